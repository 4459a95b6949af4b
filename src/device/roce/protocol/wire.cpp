#include "device/roce/protocol/wire.hpp"

#include "device/roce/protocol/fields.hpp"

namespace verbena::device::roce {
namespace {

constexpr std::uint8_t kCongestionOpcode = 1;
constexpr std::uint8_t kBackwardCongestion = 0x40;  // BECN
constexpr std::uint16_t kFullMember = 0x8000;

std::optional<Opcode> meaning_of(Service service, std::uint8_t number) {
  if (service == Service::kCongestion && number == kCongestionOpcode) {
    return Opcode{Operation::kCongestionNotice};
  }
  if (number >= kOpcodes.size()) return std::nullopt;
  const Opcode& opcode = kOpcodes[number];
  bool exists = false;
  if (service == Service::kRc || service == Service::kXrc) {
    exists = opcode.operation != Operation::kReserved;
  } else if (opcode.extra != Extra::kInvalidate) {
    exists = (service == Service::kUc && opcode.operation <= Operation::kWrite) ||
             (service == Service::kUd && opcode.operation == Operation::kSend &&
              opcode.position == Position::kOnly);
  }
  return exists ? std::optional(opcode) : std::nullopt;
}

}  // namespace

Encoded encode(const Packet& packet, std::span<std::byte> space) {
  Framing framing{.padding = static_cast<std::uint8_t>(-packet.payload_size % 4)};
  if (packet.service == Service::kCongestion) {
    framing.opcode = kCongestionOpcode;
    framing.congestion = kBackwardCongestion;
  } else {
    const auto* found = std::ranges::find(kOpcodes, static_cast<const Opcode&>(packet));
    framing.opcode = static_cast<std::uint8_t>(found - kOpcodes.begin());
  }
  FieldWriter writer(space);
  for_each_field(packet, framing, writer);
  for_each_extended_field(packet, writer);

  const std::size_t headers = space.size() - writer.bytes_left();
  std::ranges::fill(space.subspan(headers + packet.payload_size, framing.padding), std::byte());
  return {space.first(headers + packet.payload_size + framing.padding + kIcrcSize),
          space.subspan(headers, packet.payload_size)};
}

Drop decode(Bytes bytes, Packet& packet) {
  if (bytes.size() < kBaseHeaderSize + kIcrcSize) return "it is too short for RoCE";
  if (bytes.size() % 4 != 0) return "its length is not a multiple of four";
  bytes = bytes.first(bytes.size() - kIcrcSize);

  Framing framing;
  FieldReader reader(bytes);
  for_each_field(packet, framing, reader);
  if (framing.version != 0) return "its transport header has an unknown version";
  if ((framing.partition | kFullMember) != Framing().partition) {
    return "its P_Key is not that of the default partition";
  }
  const std::optional<Opcode> opcode = meaning_of(packet.service, framing.opcode);
  if (!opcode) return "its opcode is unknown";
  static_cast<Opcode&>(packet) = *opcode;

  for_each_extended_field(packet, reader);
  const std::size_t rest = reader.bytes_left();
  if (!reader.is_sound() || rest < framing.padding) return "it is too short for its opcode";
  if (rest > (packet.has_payload() ? kMaxPayload : 0)) return "it is too long for its opcode";
  packet.payload = bytes.last(rest).data();
  packet.payload_size = static_cast<std::uint32_t>(rest - framing.padding);
  return nullptr;
}

Packet management_packet() {
  Packet packet{{Operation::kSend}, Service::kUd};
  packet.destination = packet.source = kManagementQueuePair;
  packet.qkey = kManagementQkey;
  packet.payload_size = kMadSize;
  return packet;
}

void encode(const Mad& mad, std::span<std::byte> payload) {
  FieldWriter writer(payload.first(kMadSize));
  for_each_field_of_mad(mad, writer);
}

Drop decode(const Packet& packet, Mad& mad) {
  if (packet.service != Service::kUd || packet.qkey != kManagementQkey ||
      packet.payload_size != kMadSize) {
    return "it is for queue pair 1, but is no management datagram";
  }
  constexpr Drop kForeign = "it is no message of the connection manager that the device knows";
  FieldReader header(packet.bytes().subspan(kAttributeOffset - kBaseHeaderSize - 8));
  header(mad.attribute, 16);
  if (mad.attribute < Attribute::kRequest || mad.attribute > Attribute::kLookupReply)
    return kForeign;
  FieldReader reader(packet.bytes());
  for_each_field_of_mad(mad, reader);
  return reader.is_sound() ? nullptr : kForeign;
}

}  // namespace verbena::device::roce
