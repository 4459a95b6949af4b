#include "device/os/settings.hpp"

#include <dlfcn.h>

#include <charconv>
#include <cstdlib>
#include <string>

#include "device/os/addresses.hpp"
#include "device/os/annotations.hpp"
#include "device/os/diagnostics.hpp"
#include "device/os/errors.hpp"

namespace verbena::device {
namespace {

// An error number alone would not tell the user which setting to mend.
[[noreturn]] void reject_setting(const char* name, std::string_view allowed) {
  const std::string message = concat(name, " must be ", allowed);
  say(message);
  refuse(EINVAL, message);
}

bool is_auto(const char* name, std::string_view otherwise) {
  const std::string_view value = environment(name);
  if (value == otherwise) return false;
  if (!value.empty() && value != "auto") reject_setting(name, concat("auto or ", otherwise));
  return true;
}

std::uint32_t number_setting(const char* name, std::uint32_t usual, std::uint32_t least,
                             std::uint32_t most, const char* allowed) {
  const std::string_view value = environment(name);
  if (value.empty()) return usual;
  std::uint32_t result = 0;
  const auto [end, error] = std::from_chars(value.begin(), value.end(), result);
  if (error != std::errc() || end != value.end() || result < least || result > most)
    reject_setting(name, allowed);
  return result;
}

std::optional<SocketAddress> own_address() {
  const std::string_view value = environment("VERBENA_ADDRESS");
  if (value.empty()) return std::nullopt;
  const auto parsed = SocketAddress::parse(std::string(value));
  if (!parsed || parsed->is_any() || parsed->is_multicast()) {
    reject_setting("VERBENA_ADDRESS", "one IPv4 or IPv6 address, in numbers");
  }
  if (!is_on_this_host(*parsed)) {
    reject_setting("VERBENA_ADDRESS", "an address of this host; `ip address` lists them");
  }
  return parsed;
}

bool stands_in_for_librdmacm() {
  Dl_info first{};
  Dl_info own{};
  // RTLD_DEFAULT would look in this library first.
  void* program = dlopen(nullptr, RTLD_LAZY);
  return program != nullptr && dladdr(dlsym(program, "rdma_bind_addr"), &first) != 0 &&
         dladdr(reinterpret_cast<void*>(&environment), &own) != 0 &&
         first.dli_fbase == own.dli_fbase;
}

}  // namespace

std::string_view environment(const char* name) {
  const char* value = secure_getenv(name);
  return value == nullptr ? "" : value;
}

Settings Settings::read() {
  is_auto("VERBENA_DISCOVERY", "off");  // The discovery preload has no way to complain.
  const std::string_view link = kIsRoceOnly ? "roce" : environment("VERBENA_LINK");
  if (!link.empty() && link != "auto" && link != "tcp" && link != "roce") {
    reject_setting("VERBENA_LINK", "auto, tcp or roce");
  }
  const bool uses_roce = link == "roce";
  return {.rnr_grace = std::chrono::microseconds(
              number_setting("VERBENA_RNR_GRACE_US", 0, 0, uses_roce ? 0 : 60'000'000,
                             uses_roce ? "0 on the RoCE link" : "from 0 to 60000000")),
          .uses_roce = uses_roce,
          .allows_local_link = link != "tcp",
          // Valgrind cannot see what another process writes, and would take it for uninitialised.
          .allows_direct_copy = is_auto("VERBENA_DIRECT_COPY", "off") && !is_under_valgrind(),
          .shares_ports = stands_in_for_librdmacm(),
          .port_shift = static_cast<std::uint16_t>(
              number_setting("VERBENA_PORT_SHIFT", 0, 0, UINT16_MAX, "a number from 0 to 65535")),
          .connect_timeout = std::chrono::seconds(number_setting(
              "VERBENA_CONNECT_TIMEOUT", 20, 1, UINT16_MAX, "from 1 to 65535 seconds")),
          .address = own_address()};
}

}  // namespace verbena::device
