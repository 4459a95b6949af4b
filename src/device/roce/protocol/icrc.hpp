#pragma once

// The invariant CRC, which ends every packet. It is Ethernet's CRC-32, least significant byte
// first, over eight bytes of ones, the IP and UDP headers, and the packet. The fields that a router
// may change count as all ones.
//
// A UDP socket shows neither of those headers, so both ends must work them out. Only the IPv4 ID is
// hard. A sender knows it because Linux counts it from zero in each call on a socket that is
// unconnected and never fragments. A receiver solves for it, which leaves 16 bits as the check.

#include "device/roce/protocol/wire.hpp"

namespace verbena::device::roce {

inline bool is_ipv4(const Gid& gid) {
  return IN6_IS_ADDR_V4MAPPED(reinterpret_cast<const in6_addr*>(gid.data()));
}

// What the IP and UDP headers of a packet say.
struct Envelope {
  alignas(in6_addr) Gid source{};
  alignas(in6_addr) Gid destination{};
  std::uint16_t source_port = 0;
  std::uint16_t id = 0;            // IPv4 only.
  std::uint8_t traffic_class = 0;  // Its two low bits are ECN's.
  std::uint8_t hop_limit = 0;

  [[nodiscard]] bool has_met_congestion() const { return (traffic_class & 3) == 3; }
};

inline constexpr std::size_t kIpv4AndUdp = 20 + 8;
inline constexpr std::size_t kIpv6AndUdp = 40 + 8;

// Writes the two headers as the ICRC sees them, or else as they travel but with checksums of zero.
std::span<std::byte> write_envelope(const Envelope& envelope, std::size_t packet_size,
                                    bool is_masked, std::span<std::byte> space);

// In both, the packet ends with the ICRC's four bytes.
void write_icrc(const Envelope& envelope, std::span<std::byte> packet);
// Sets the envelope's ID to the one that fits. False if none does.
bool check_icrc(Envelope& envelope, Bytes packet);

}  // namespace verbena::device::roce
