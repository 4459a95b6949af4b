// What the two ends' parameters mean for a queue pair.

#include "device/cm/connection.hpp"
#include "device/verbs/qp_attributes.hpp"

namespace verbena::device::cm {
namespace {

constexpr std::uint8_t kRnrTimer = 0;  // 655 ms, as Linux sets it.

ibv_qp_state before(ibv_qp_state state) { return static_cast<ibv_qp_state>(state - 1); }

}  // namespace

int Connection::describe(ibv_qp_attr& attributes) const {
  const ibv_qp_state state = attributes.qp_state;
  require(id_->c()->verbs != nullptr, EINVAL, "the id has no device yet");
  require(state >= IBV_QPS_INIT && state <= IBV_QPS_RTS, EINVAL, "the manager sets no such state");
  require(state == IBV_QPS_INIT || peer_ || is_datagram(), EINVAL, "the peer is not known yet");
  attributes = {.qp_state = state, .qkey = RDMA_UDP_QKEY, .port_num = limits::kPort};
  const bool is_told = own_.queue_pair_type != 0;
  const auto type = is_told ? static_cast<ibv_qp_type>(own_.queue_pair_type) : id_->c()->qp_type;

  if (peer_ && !is_datagram()) {
    // The answer settles both depths. Until it is given, the request's stand.
    const bool is_ours = is_told && !is_active_;
    const auto depth = [](std::uint8_t wish) {
      return std::min<std::uint8_t>(wish, limits::kReadDepth);
    };
    attributes.max_dest_rd_atomic =
        depth(is_ours ? own_.responder_resources : peer_->initiator_depth);
    attributes.max_rd_atomic = depth(is_ours ? own_.initiator_depth : peer_->responder_resources);
    attributes.qp_access_flags =
        peer_->initiator_depth != 0 ? kRemoteRights : std::uint32_t{IBV_ACCESS_REMOTE_WRITE};
    attributes.path_mtu = static_cast<ibv_mtu>(peer_->path_mtu);
    attributes.rq_psn = starting_psn_;
    attributes.sq_psn = peer_->starting_psn;
    attributes.dest_qp_num = peer_->queue_pair & 0xffffff;
    attributes.ah_attr = id_->path_to(id_->destination());
    attributes.min_rnr_timer = kRnrTimer;
    attributes.timeout = id_->options().ack_timeout;
    attributes.retry_cnt = retry_count();
    attributes.rnr_retry = std::min<std::uint8_t>(peer_->rnr_retry_count, 7);
  }
  // The rights are known only now, and a program need not go through INIT again for them.
  const bool has_rights = state == IBV_QPS_RTR && !is_datagram();
  return required_attributes(type, before(state), state) | (has_rights ? IBV_QP_ACCESS_FLAGS : 0);
}

void Connection::drive(QueuePairHandle& queue_pair, ibv_qp_state goal) const {
  for (const ibv_qp_state state : {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS}) {
    if (state > goal) break;
    ibv_qp_attr attributes{.qp_state = state};
    const int mask = describe(attributes);
    queue_pair.modify(attributes, mask);
  }
}

}  // namespace verbena::device::cm
