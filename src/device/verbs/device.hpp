#pragma once

// The device and its one port, as the queries describe them.

#include <bit>

#include <infiniband/verbs.h>

#include "base/socket_address.hpp"
#include "device/stream/link/wire.hpp"

namespace verbena::device {

inline constexpr int kGidCount = 2;
inline constexpr std::uint16_t kDefaultPartition = 0xffff;

ibv_device* the_device();
ibv_device_attr_ex device_attributes();
ibv_port_attr port_attributes(std::uint32_t port);
void check_port(std::uint32_t port);

wire::Gid gid_at(std::uint32_t index);
// The index that suits traffic from an address of this family.
std::uint8_t gid_index_for(const SocketAddress& address);

inline wire::Gid to_gid(const SocketAddress& address) {
  return std::bit_cast<wire::Gid>(address.as_ipv6());
}
inline wire::Gid to_gid(const ibv_gid& gid) { return std::bit_cast<wire::Gid>(gid); }
inline SocketAddress to_address(const wire::Gid& gid) {
  return SocketAddress::from_ipv6(std::bit_cast<in6_addr>(gid));
}

}  // namespace verbena::device
