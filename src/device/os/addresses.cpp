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

unsigned interface_with(const SocketAddress& address) {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return 0;
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> list(first, freeifaddrs);
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    const auto own = SocketAddress::from(entry->ifa_addr);
    if (own && own->has_same_ip(address)) return if_nametoindex(entry->ifa_name);
  }
  return 0;
}

}  // namespace verbena::device
