#include "device/roce/transport.hpp"

namespace verbena::device::roce {
namespace {

PacketKind kind_of(const Packet& packet) {
  switch (packet.operation) {
    case Operation::kSend:
      return PacketKind::kSend;
    case Operation::kWrite:
      return PacketKind::kWrite;
    case Operation::kRead:
    case Operation::kReadResponse:
      return PacketKind::kRead;
    case Operation::kAcknowledge:
    case Operation::kCongestionNotice:
      return PacketKind::kAcknowledgement;
    default:
      return PacketKind::kAtomic;
  }
}

}  // namespace

Gid source_for(const Path& path) {
  const SocketAddress own = to_address(path.source);
  const SocketAddress target = to_address(path.target);
  if (own.family() == target.family() &&
      (!own.is_loopback() || target.is_multicast() || is_on_this_host(target))) {
    return path.source;
  }
  if (target.is_multicast()) return to_gid(SocketAddress::loopback(target.family()));
  const std::optional<SocketAddress> source = source_towards(target);
  if (!source) refuse(ENETUNREACH, concat("there is no route to ", target.ip_text()));
  return to_gid(*source);
}

PacketFate fate_of(QueuePair& owner, const Packet& packet) {
  return owner.is_gated() ? owner.gate_packet(kind_of(packet), packet.payload_size) : PacketFate();
}

void offer_for_polling(const QueuePair& owner, const Port& port) {
  for (const auto* queue : {&owner.setup().send_cq, &owner.setup().receive_cq}) {
    if (*queue) (*queue)->note_source(port.receiver(), false);
  }
}

}  // namespace verbena::device::roce
