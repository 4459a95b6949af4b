#pragma once

// IP addresses, the GIDs that stand for them, and the routes between them.

#include <array>
#include <bit>
#include <cstdint>
#include <optional>
#include <vector>

#include <infiniband/verbs.h>

#include "base/socket_address.hpp"

namespace verbena::device {

// As on RoCE v2: an IPv6 address, or an IPv4 one in its mapped form.
using Gid = std::array<std::uint8_t, 16>;

inline Gid to_gid(const SocketAddress& address) { return std::bit_cast<Gid>(address.as_ipv6()); }
inline Gid to_gid(const ibv_gid& gid) { return std::bit_cast<Gid>(gid); }
inline SocketAddress to_address(const Gid& gid) {
  return SocketAddress::from_ipv6(std::bit_cast<in6_addr>(gid));
}

// An IPv4-mapped address as plain IPv4; any other as it is.
SocketAddress unmapped(const SocketAddress& address);

// The address that traffic to `destination` would come from, if there is a route. Sends nothing.
std::optional<SocketAddress> source_towards(const SocketAddress& destination);
bool is_on_this_host(const SocketAddress& address);
// Those of its network interfaces.
std::vector<SocketAddress> own_addresses();
// The index of the network interface that has the address; zero if none has.
unsigned interface_with(const SocketAddress& address);

}  // namespace verbena::device
