// The rules of UD, which are the same under every provider.

#include "device/verbs/queue_pair.hpp"

namespace verbena::device {
namespace {

// On RoCE, mlx adapters report the kind of header in place of a service level. UCX reads it.
constexpr std::uint8_t kOverIpv6 = 1;
constexpr std::uint8_t kOverIpv4 = 2;

}  // namespace

void QueuePair::send_datagrams() {
  while (state() == IBV_QPS_RTS && !sends_.is_empty()) {
    const std::uint32_t oldest = sends_.oldest();
    const auto status =
        faults_ ? faults_->send_datagram(oldest) : transport_->send_datagram(sends_.at(oldest));
    if (!status) return;
    complete_send(*status);
  }
}

const char* QueuePair::receive_datagram(const Datagram& datagram, Bytes payload) {
  if (!can_receive()) return "the queue pair is not in RTR or RTS";
  if (faults_ && faults_->drops_datagrams()) return "a fault says so";
  if (datagram.qkey != attributes_.qkey) return "its Q_Key is not the queue pair's";
  if (payload.size() > limits::kDatagram) return "it is longer than the MTU";
  // Anyone can send a datagram, so one that is too long is dropped and costs no receive.
  constexpr std::uint32_t kNonePosted = UINT32_MAX;
  const auto size = static_cast<std::uint32_t>(sizeof(ibv_grh) + payload.size());
  Receive receive;
  receive.sge_count = kNonePosted;
  if (!take_receive(receive, size)) {
    if (receive.sge_count != kNonePosted && !std::exchange(has_explained_drop_, true)) {
      explain(name(), " drops a datagram: with its GRH of 40 bytes, ",
              too_long(size, size_of(receive.sges())), " (said once)");
    }
    return receive.sge_count == kNonePosted ? "no receive is posted"
                                            : "the next receive is too short";
  }
  note_peer_request();
  const ibv_wc_status status =
      place_datagram(receive, network_header(datagram.path, payload.size()), payload);
  deliver_received(
      *setup_.receive_cq,
      {.wc = {.wr_id = receive.id,
              .status = status,
              .opcode = IBV_WC_RECV,
              .byte_len = size,
              .imm_data = htonl(datagram.immediate.value_or(0)),
              .src_qp = datagram.source,
              .wc_flags = IBV_WC_GRH | (datagram.immediate ? unsigned{IBV_WC_WITH_IMM} : 0),
              .sl = datagram.path.is_ipv4() ? kOverIpv4 : kOverIpv6},
       .is_solicited = datagram.is_solicited});
  if (status == IBV_WC_LOC_PROT_ERR) enter_error();
  return nullptr;
}

ibv_wc_status QueuePair::place_datagram(const Receive& receive, const ibv_grh& header,
                                        Bytes payload) {
  if (const ibv_wc_status status = gate_receive(payload.size(), false); status != IBV_WC_SUCCESS) {
    note_cause("a fault says so");
    return status;
  }
  const Access access{receive_domain(), kLocalWrite};
  KeyRefs front;
  KeyRefs back;
  if (!front.add(receive.sges(), access, 0, sizeof header) ||
      !back.add(receive.sges(), access, sizeof header, payload.size())) {
    note_cause(why_refused(receive.sges(), access));
    return IBV_WC_LOC_PROT_ERR;
  }
  scatter(std::as_bytes(std::span(&header, 1)), front.pieces());
  scatter(payload, back.pieces());
  return IBV_WC_SUCCESS;
}

}  // namespace verbena::device
