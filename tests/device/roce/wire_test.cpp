// The wire format and the ICRC.

#include <gtest/gtest.h>

#include "device/roce/lossy_wire.hpp"
#include "device/roce/protocol/icrc.hpp"

namespace verbena::device::roce::test {
namespace {

Data from_hex(std::string_view digits) {
  Data bytes;
  for (std::size_t i = 0; i < digits.size(); i += 2) {
    bytes.push_back(
        static_cast<std::byte>(std::stoi(std::string(digits.substr(i, 2)), nullptr, 16)));
  }
  return bytes;
}

Envelope between(const char* source, const char* destination, std::uint16_t id = 0) {
  return {to_gid(*SocketAddress::parse(source)), to_gid(*SocketAddress::parse(destination)), 49152,
          id};
}

TEST(Wire, AWriteIsAsScapyMakesIt) {
  Packet packet{{Operation::kWrite, Position::kOnly, Extra::kImmediate},
                Service::kRc,
                true,
                true,
                0x010203,
                0xabcdef};
  packet.address = 0x1122334455667788;
  packet.rkey = 0x99aabbcc;
  packet.length = 5;
  packet.immediate = 0xdeadbeef;
  Data bytes = encoded(packet, from_hex("68656c6c6f"));
  write_icrc(between("192.0.2.1", "192.0.2.2", 0x1234), bytes);
  EXPECT_EQ(bytes, from_hex("0bf0ffff0001020380abcdef112233445566778899aabbcc"
                            "00000005deadbeef68656c6c6f0000005be0a553"));
}

TEST(Wire, EveryOpcodeThatDecodesEncodesToTheSameBytes) {
  std::set<int> known;
  for (int opcode = 0; opcode < 256; ++opcode) {
    for (std::size_t size = 16; size <= 64; size += 4) {
      Data bytes = from_hex("0040ffff00123456800000fe");
      bytes[0] = static_cast<std::byte>(opcode);
      bytes.resize(size);
      Packet packet;
      if (decode(bytes, packet) != nullptr) continue;
      known.insert(opcode);
      if (packet.service == Service::kCongestion) bytes[4] = std::byte{0x40};
      EXPECT_EQ(encoded(packet, packet.bytes()), bytes) << opcode;
    }
  }
  EXPECT_EQ(known.size(), 23 + 12 + 2 + 1 + 23);  // RC, UC, UD, the CNP and XRC.
}

TEST(Wire, PrivateDataHasTheRoomThatTheSpecificationLeaves) {
  using enum Attribute;
  for (const auto& [attribute, room] : {std::pair(kRequest, 56),
                                        {kReceipt, 222},
                                        {kReject, 148},
                                        {kReply, 196},
                                        {kReadyToUse, 224},
                                        {kDisconnectRequest, 220},
                                        {kLookupRequest, 180},
                                        {kLookupReply, 136}}) {
    Mad sent{attribute};
    sent.private_data.fill(std::byte{1});
    const Data bytes = encoded(sent);
    Packet packet;
    Mad mad;
    ASSERT_EQ(decode(bytes, packet), nullptr);
    ASSERT_EQ(decode(packet, mad), nullptr);
    EXPECT_EQ(std::ranges::count(mad.private_data, std::byte{1}), room);
  }
}

TEST(Wire, APsnMeansTheNearestCount) {
  EXPECT_EQ(unwrap(0, 2 * kPsnSpace - 1), 2 * kPsnSpace);
  EXPECT_EQ(unwrap(0xffffff, 2 * kPsnSpace), 2 * kPsnSpace - 1);
  EXPECT_EQ(unwrap(0x7fffff, kPsnSpace), kPsnSpace + 0x7fffff);
  EXPECT_EQ(unwrap(0x800000, kPsnSpace), kPsnSpace / 2);
}

TEST(Icrc, AReceiverFindsTheIdAtEverySize) {
  std::mt19937 random(1);
  for (std::size_t size = 16; size <= kMaxPacket; size += 4) {
    Data packet(size, static_cast<std::byte>(size));
    const auto id = static_cast<std::uint16_t>(random());
    Envelope envelope = between("192.0.2.1", "192.0.2.2", id);
    write_icrc(envelope, packet);
    ASSERT_TRUE(check_icrc(envelope, packet)) << size;
    ASSERT_EQ(envelope.id, id);
  }
}

// Solving for the ID leaves only 16 bits of the check, so this is not a matter of course.
TEST(Icrc, NoFlippedBitPassesForAnotherId) {
  for (Envelope envelope : {between("192.0.2.1", "192.0.2.2"), between("fd00::1", "fd00::2")}) {
    Data packet(kMaxPacket);
    write_icrc(envelope, packet);
    for (std::size_t bit = 0; bit < 8 * packet.size(); ++bit) {
      packet[bit / 8] ^= std::byte{1} << bit % 8;
      const bool is_masked = bit / 8 == 4;
      EXPECT_EQ(check_icrc(envelope, packet), is_masked) << bit;
      packet[bit / 8] ^= std::byte{1} << bit % 8;
    }
  }
}

}  // namespace
}  // namespace verbena::device::roce::test
