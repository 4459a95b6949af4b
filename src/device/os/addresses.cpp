#include "device/os/addresses.hpp"

#include <ifaddrs.h>
#include <net/if.h>

#include <memory>

#include "device/os/errors.hpp"
#include "device/os/sockets.hpp"

namespace verbena::device {

SocketAddress unmapped(const SocketAddress& address) {
  const SocketAddress plain = SocketAddress::from_ipv6(address.as_ipv6(), address.port());
  return plain.family() == AF_INET ? plain : address;
}

std::optional<SocketAddress> source_towards(const SocketAddress& destination) {
  const PrivateFd probe = try_socket(destination.family(), SOCK_DGRAM, Reserve::kUse);
  if (!probe) {
    if (errno != EAFNOSUPPORT) refuse(errno, "cannot make a socket");
    return std::nullopt;
  }
  const SocketAddress target = destination.with_port(1);
  if (connect(probe.get(), target.get(), target.size()) != 0) return std::nullopt;
  const auto source = SocketAddress::local_end_of(probe.get());
  return source ? std::optional(source->with_port(0)) : std::nullopt;
}

bool is_on_this_host(const SocketAddress& address) {
  if (address.is_loopback()) return true;
  const auto source = source_towards(address);
  return source && source->has_same_ip(address);
}

namespace {

void for_each_own_address(auto visit) {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return;
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> list(first, freeifaddrs);
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    if (const auto own = SocketAddress::from(entry->ifa_addr)) visit(*own, entry->ifa_name);
  }
}

}  // namespace

std::vector<SocketAddress> own_addresses() {
  std::vector<SocketAddress> all;
  for_each_own_address([&](const SocketAddress& own, const char*) { all.push_back(own); });
  return all;
}

unsigned interface_with(const SocketAddress& address) {
  unsigned index = 0;
  for_each_own_address([&](const SocketAddress& own, const char* interface) {
    if (index == 0 && own.has_same_ip(address)) index = if_nametoindex(interface);
  });
  return index;
}

}  // namespace verbena::device
