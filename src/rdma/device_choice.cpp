#include "rdma/device_choice.hpp"

#include "base/try.hpp"
#include "base/unique_fd.hpp"
#include "rdma/connection_manager.hpp"

namespace verbena::rdma {
namespace {

// Connecting a datagram socket consults the routing table, and sends nothing.
std::optional<SocketAddress> local_address_towards(const SocketAddress& address) {
  constexpr std::uint16_t kAnyValidPort = 9;
  const UniqueFd probe(socket(address.family(), SOCK_DGRAM | SOCK_CLOEXEC, 0));
  if (!probe || connect(probe.get(), address.with_port(kAnyValidPort).get(), address.size()) != 0) {
    return std::nullopt;
  }
  return SocketAddress::local_end_of(probe.get());
}

bool system_serves(const SocketAddress& address) {
  if (address.is_loopback()) return false;
  const Expected<const Library*> library = system_library();
  if (!library || device_names(**library).empty()) return false;
  if (address.is_any()) return true;
  const std::optional<SocketAddress> local = local_address_towards(address);
  const Expected<std::unique_ptr<ConnectionManager>> manager = ConnectionManager::open(**library);
  return local && manager && (*manager)->has_device_at(*local);
}

}  // namespace

Expected<const Library*> choose_library(const Options& options, const SocketAddress& address) {
  const Device device = options.device;
  if (options.link == Link::kRoce) {
    if (device != Device::kSystem) return roce_library();
    return fail(ErrorCode::kInvalidArgument,
                "the RoCE link is the soft device's, so it cannot go with the system's devices");
  }
  if (device == Device::kSoft || (device == Device::kAuto && !system_serves(address))) {
    return soft_library();
  }
  const Library* library = VERBENA_TRY(system_library());
  if (device_names(*library).empty()) {
    return fail(ErrorCode::kUnsupported, "this system has no RDMA device; use the soft device");
  }
  return library;
}

}  // namespace verbena::rdma
