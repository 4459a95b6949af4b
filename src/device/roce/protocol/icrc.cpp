#include "device/roce/protocol/icrc.hpp"

#include <endian.h>
#include <libdeflate.h>
#include <netinet/ip.h>

#include "device/roce/protocol/fields.hpp"

namespace verbena::device::roce {
namespace {

// A CRC is a polynomial over GF(2), modulo this one. The top bit is the constant term.
constexpr std::uint32_t kPolynomial = 0xedb8'8320;
constexpr std::uint32_t kOne = 0x8000'0000;

constexpr std::uint32_t product(std::uint32_t a, std::uint32_t b) {
  std::uint32_t result = 0;
  for (; a != 0; a <<= 1) {
    result ^= b & -(a >> 31);
    b = b >> 1 ^ (kPolynomial & -(b & 1));
  }
  return result;
}

// The bytes from the IPv4 ID to the end of the UDP header.
constexpr std::size_t kFromTheId = kIpv4AndUdp - 4;

// Each bit that follows a field multiplies its share of the CRC by x. Entry n undoes n words.
constexpr auto kUndoing = [] {
  std::array<std::uint32_t, (kFromTheId + kMaxPacket) / 4> table{kOne};
  for (std::size_t words = 1; words < table.size(); ++words) {
    std::uint32_t value = table[words - 1];
    for (int bit = 0; bit < 32; ++bit) {
      value = (value & kOne) != 0 ? (value ^ kPolynomial) << 1 | 1 : value << 1;
    }
    table[words] = value;
  }
  return table;
}();

std::uint32_t icrc_of(const Envelope& envelope, Bytes packet) {
  constexpr std::size_t kOnes = 8;  // They stand for InfiniBand's local route header.
  constexpr std::size_t kCongestionBits = 4;
  std::array<std::byte, kOnes + kIpv6AndUdp + kBaseHeaderSize> start;
  std::fill_n(start.begin(), kOnes, std::byte{0xff});
  const std::size_t headers =
      kOnes + write_envelope(envelope, packet.size(), true, std::span(start).subspan(kOnes)).size();
  std::copy_n(packet.begin(), kBaseHeaderSize, start.begin() + headers);
  start[headers + kCongestionBits] = std::byte{0xff};

  const Bytes rest = packet.subspan(kBaseHeaderSize, packet.size() - kBaseHeaderSize - kIcrcSize);
  return libdeflate_crc32(libdeflate_crc32(0, start.data(), headers + kBaseHeaderSize), rest.data(),
                          rest.size());
}

}  // namespace

std::span<std::byte> write_envelope(const Envelope& envelope, std::size_t packet_size,
                                    bool is_masked, std::span<std::byte> space) {
  const unsigned mask = is_masked ? UINT32_MAX : 0;
  const std::size_t udp_size = 8 + packet_size;
  const bool is_v4 = is_ipv4(envelope.destination);
  const std::size_t address_size = is_v4 ? 4 : 16;

  FieldWriter field(space);
  if (is_v4) {
    field(0x45, 8), field(envelope.traffic_class | mask, 8), field(20 + udp_size, 16);
    field(envelope.id, 16), field(IP_DF, 16);
    field(envelope.hop_limit | mask, 8), field(IPPROTO_UDP, 8), field(mask, 16);
  } else {
    field(6, 4), field(envelope.traffic_class | mask, 8), field(mask, 20);
    field(udp_size, 16), field(IPPROTO_UDP, 8), field(envelope.hop_limit | mask, 8);
  }
  field.bytes(std::span(envelope.source).last(address_size));
  field.bytes(std::span(envelope.destination).last(address_size));
  field(envelope.source_port, 16), field(kUdpPort, 16), field(udp_size, 16), field(mask, 16);
  return space.first(is_v4 ? kIpv4AndUdp : kIpv6AndUdp);
}

void write_icrc(const Envelope& envelope, std::span<std::byte> packet) {
  const std::uint32_t icrc = htole32(icrc_of(envelope, packet));
  std::memcpy(packet.last(kIcrcSize).data(), &icrc, kIcrcSize);
}

bool check_icrc(Envelope& envelope, Bytes packet) {
  if (packet.size() < kBaseHeaderSize + kIcrcSize || packet.size() > kMaxPacket) return false;
  std::uint32_t icrc = 0;
  std::memcpy(&icrc, packet.last(kIcrcSize).data(), kIcrcSize);
  envelope.id = 0;
  const std::uint32_t difference = icrc_of(envelope, packet) ^ le32toh(icrc);
  if (difference == 0 || !is_ipv4(envelope.destination)) return difference == 0;

  // A CRC is linear, so the difference is the ID's own share, and nothing else.
  const std::uint32_t word =
      product(difference, kUndoing[(kFromTheId + packet.size() - kIcrcSize) / 4]);
  envelope.id = __builtin_bswap16(static_cast<std::uint16_t>(word));
  return word <= UINT16_MAX;
}

}  // namespace verbena::device::roce
