// Sending. The answers are handled in requester_responses.cpp.

#include "device/stream/requester.hpp"

#include "base/system_error.hpp"
#include "device/stream/direct_batch.hpp"

namespace verbena::device {
namespace {

constexpr auto kShortageRetry = std::chrono::milliseconds(5);
constexpr auto kLongestShortage = std::chrono::milliseconds(500);

wire::Operation operation_of(ibv_wr_opcode opcode) {
  switch (opcode) {
    case IBV_WR_RDMA_WRITE:
    case IBV_WR_RDMA_WRITE_WITH_IMM:
      return wire::Operation::kWrite;
    case IBV_WR_RDMA_READ:
      return wire::Operation::kRead;
    case IBV_WR_ATOMIC_CMP_AND_SWP:
      return wire::Operation::kCompareSwap;
    case IBV_WR_ATOMIC_FETCH_AND_ADD:
      return wire::Operation::kFetchAdd;
    default:
      return wire::Operation::kSend;
  }
}

ibv_wc_status local_status(const SendRequest& request, std::uint32_t domain) {
  const bool is_unreadable = (request.transport_state & kIsUnreadable) != 0;
  return is_unreadable ? IBV_WC_LOC_PROT_ERR : request.local_status(domain);
}

}  // namespace

void Requester::set_qp_link(std::shared_ptr<QpLink> qp_link) {
  qp_link_ = std::move(qp_link);
  may_dial_ = restarts_ = true;
  acks_ahead_ = 0;
}

bool Requester::is_running() const {
  return owner_.state() == IBV_QPS_RTS || owner_.state() == IBV_QPS_SQD;
}

bool Requester::may_begin(std::uint32_t position) const {
  return position != queue_.end() && (owner_.state() == IBV_QPS_RTS || is_before(position, begun_));
}

void Requester::advance() {
  if (queue_.is_empty() || !is_running()) return;
  // Requests that were flushed meanwhile are behind us.
  if (is_before(next_, queue_.oldest())) begun_ = next_ = queue_.oldest();
  turn_left_ = kBytesPerTurn;
  while (!retry_at_ && is_running() && may_begin(next_) && step() == Step::kDone) {
  }
  if (!qp_link_ || queue_.is_empty()) return;
  qp_link_->link->flush();
  qp_link_->offer_for_polling();
  watch_for_silence();
}

bool Requester::must_wait_for_responses(const SendRequest& request) const {
  if (is_idle()) return false;
  if (request.has(IBV_SEND_FENCE) && fetches_under_way_ != 0) return true;
  if (request.fetches() && fetches_under_way_ >= limits::kReadDepth) return true;
  // Different XRC receive queues may be in different processes, which do not answer in order.
  return request.target != queue_.at(queue_.oldest()).target;
}

Requester::Step Requester::step() {
  SendRequest& request = queue_.at(next_);
  if (payload_sent_) return continue_long_payload(request);
  if (request.is_local())
    return is_idle() ? complete(owner_.carry_out_oldest_locally()) : Step::kWait;
  if (const auto status = local_status(request, owner_.setup().domain); status != IBV_WC_SUCCESS) {
    return is_idle() ? complete(status) : Step::kWait;
  }
  if (const SendGate gate = owner_.gate_send(next_, is_idle()); gate.action != SendGate::kGo) {
    return gate.action == SendGate::kComplete ? complete(gate.status) : Step::kWait;
  }
  if (!qp_link_ && !dial()) return Step::kWait;
  mark_begun(next_ + 1);
  if (!qp_link_->is_welcome || must_wait_for_responses(request)) return Step::kWait;

  if (DirectBatch::suits(request, owner_, *qp_link_)) {
    if (is_idle()) return copy_directly();
    // It must not overtake the frames before it, and a long one is worth the wait.
    if (request.length > wire::kMaxShortPayload) return Step::kWait;
  }
  return qp_link_->link->has_room() ? transmit(request) : Step::kWait;
}

bool Requester::dial() {
  try {
    const Path path = Path::from(owner_.attributes().ah_attr);
    const Peer peer{owner_.attributes().dest_qp_num, path.target, path.source};
    if (may_dial_) {
      set_qp_link(QpLink::start(owner_, QpnTable::dial_number(hello_to(peer, owner_)), peer));
    }
  } catch (const VerbsError& failure) {
    if (is_shortage(failure.error)) {
      on_shortage(failure);
      return false;
    }
    owner_.note_cause(failure.reason, ": ", error_name(failure.error));
  }
  short_since_.reset();
  if (!qp_link_) {
    mark_begun(queue_.end());
    on_link_lost();
    return false;
  }
  outgoing_link_.reset();
  qp_link_->is_welcome = false;
  return true;
}

// Other links that are being set up may hold the reserve for a moment. A shortage that lasts is
// this end's failure, and the peer is not to blame.
void Requester::on_shortage(const VerbsError& failure) {
  const auto now = Clock::now();
  if (!short_since_) short_since_ = now;
  if (now - *short_since_ < kLongestShortage) return retry_after(kShortageRetry);
  owner_.note_cause(describe(failure));
  complete(IBV_WC_GENERAL_ERR);
}

// What the copy cannot do goes as frames, so that the memory's owner finds the error.
Requester::Step Requester::copy_directly() {
  std::uint32_t count = 0;
  bool is_copied = false;
  {
    DirectBatch batch(owner_, *qp_link_);
    // Under faults each request must be judged by itself.
    const std::uint32_t most = owner_.is_gated() ? 1 : UINT32_MAX;
    while (count < most && may_begin(next_ + count) && batch.add(queue_.at(next_ + count))) ++count;
    is_copied = count != 0 ? batch.copy() : batch.copy_in_steps(queue_.at(next_));
  }
  for (count = std::max(count, 1U); count != 0; --count) {
    if (is_copied) {
      complete(IBV_WC_SUCCESS);
    } else {
      queue_.at(next_ + count - 1).transport_state |= kAvoidsDirectCopy;
    }
  }
  return Step::kDone;
}

Requester::Step Requester::transmit(const SendRequest& request) {
  Link& link = *qp_link_->link;
  wire::Request header{.operation = operation_of(request.opcode),
                       .flags = wire_flags(request),
                       .length = static_cast<std::uint32_t>(request.length),
                       .immediate = request.immediate,
                       .shared_queue = request.target};
  if (header.operation != wire::Operation::kSend) {
    header.address = request.remote_address;
    header.rkey = request.rkey;
  }
  if (restarts_) header.flags |= wire::Request::kRestart;
  responder_.acknowledge_across(link);

  if (request.fetches()) {
    wire::Operands operands{request.compare_or_add, request.swap};
    const iovec rest{&operands, request.is_atomic() ? sizeof operands : 0};
    link.queue(wire::Kind::kRequest, wire::bytes_of(header), {&rest, 1});
    ++fetches_under_way_;
  } else if (request.length <= wire::kMaxShortPayload) {
    KeyRefs refs;
    if (!request.add_to(refs, owner_.setup().domain)) return Step::kDone;  // `step` looks again.
    link.queue(wire::Kind::kRequest, wire::bytes_of(header), refs.pieces());
  } else if (DirectBatch::may_lend(request, owner_, *qp_link_)) {
    send_references(header, request);
  } else {
    link.let_go(wire::Kind::kRequestData);
    link.queue(wire::Kind::kRequest, wire::bytes_of(header));
    restarts_ = false;
    payload_sent_ = 0;
    return Step::kDone;
  }
  mark_sent();
  return Step::kDone;
}

void Requester::send_references(wire::Request header, const SendRequest& request) {
  std::array<wire::Reference, kMaxSge> references;
  std::ranges::transform(request.sges(), references.begin(), [](const ibv_sge& sge) {
    return wire::Reference{sge.addr, sge.length, sge.lkey};
  });
  header.flags |= wire::Request::kByReference;
  const iovec rest{references.data(), request.sge_count * sizeof(wire::Reference)};
  qp_link_->link->queue(wire::Kind::kRequest, wire::bytes_of(header), {&rest, 1});
}

// The last byte has a frame of its own, which vouches for all before it and lands after it.
Requester::Step Requester::continue_long_payload(SendRequest& request) {
  Link& link = *qp_link_->link;
  if (!link.has_room()) return Step::kWait;
  if (turn_left_ == 0) {
    link.wake_soon();
    return Step::kWait;
  }
  const std::uint32_t domain = owner_.setup().domain;
  const std::uint64_t last = request.length - 1;
  KeyRefs refs;
  if (link.take_fault(wire::Kind::kRequestData) || !request.add_to(refs, domain, last) ||
      (*payload_sent_ == last && !fault_in(refs.pieces(), 1, false))) {
    request.transport_state |= kIsUnreadable;
    payload_sent_.reset();
  } else if (*payload_sent_ == last) {
    link.queue(wire::Kind::kRequestEnd, {}, refs.pieces());
    mark_sent();
  } else {
    const std::size_t size = std::min(wire::kMaxDataBody, last - *payload_sent_);
    link.queue_data(wire::Kind::kRequestData, request.sges(), {domain, kLocalRead}, *payload_sent_,
                    size);
    *payload_sent_ += size;
    turn_left_ -= std::min(turn_left_, size);
  }
  return Step::kDone;
}

void Requester::mark_begun(std::uint32_t end) {
  if (is_before(begun_, end)) begun_ = end;
}

void Requester::mark_sent() {
  ++next_;
  payload_sent_.reset();
  restarts_ = false;
}

}  // namespace verbena::device
