#include "device/roce/protocol/requester.hpp"

#include "device/verbs/qp_attributes.hpp"

namespace verbena::device::roce {
namespace {

constexpr std::uint8_t kNoRnrLimit = 7;
constexpr std::uint32_t kShortestPart = 8;
constexpr std::uint32_t kLongestPart = 30;
constexpr Duration kLossyTime = std::chrono::seconds(10);
constexpr Duration kSoonestProbe = std::chrono::milliseconds(2);

Operation operation_of(const SendRequest& request) {
  if (request.is_send()) return Operation::kSend;
  if (request.opcode == IBV_WR_RDMA_READ) return Operation::kRead;
  if (!request.is_atomic()) return Operation::kWrite;
  return request.opcode == IBV_WR_ATOMIC_CMP_AND_SWP ? Operation::kCompareSwap
                                                     : Operation::kFetchAdd;
}

}  // namespace

Requester::Requester(Owner& owner, const Settings& settings, std::uint32_t first_psn)
    : owner_(owner),
      settings_(settings),
      acknowledged_(kPsnSpace + first_psn),
      next_(acknowledged_),
      highest_(acknowledged_) {}

// ---- Sending ----

void Requester::advance(Time now, std::uint32_t largest_window) {
  on_timers(now);
  window_.limit_to(largest_window);
  while (!resume_at_ && (sending_ < begun_.size() || begin_next()) && send_next(now)) {
  }
}

bool Requester::begin_next() {
  SendGate gate;
  while ((gate = owner_.admit(sending_)).action == SendGate::kComplete) {
    owner_.complete(gate.status);
  }
  if (gate.action == SendGate::kWait) return false;
  const SendRequest& request = owner_.request(sending_);
  if (request.has(IBV_SEND_FENCE) && fetches_ != 0) return false;
  const std::uint32_t packets =
      request.is_atomic() ? 1 : packets_for(request.length, settings_.mtu);
  begun_.push_back(
      {next_, next_ + packets, std::clamp(window_.size(), kShortestPart, kLongestPart)});
  if (request.fetches()) ++fetches_;
  return true;
}

bool Requester::send_next(Time now) {
  const Begun begun = begun_[sending_];
  const SendRequest& request = owner_.request(sending_);
  const std::uint64_t index = next_ - begun.first;
  const auto packets = static_cast<std::uint32_t>(
      request.fetches() ? std::min(begun.part - index % begun.part, begun.end - next_) : 1);
  if (!has_room_for(request, packets, now)) return false;

  const Packet packet = packet_of(request, packets);
  if (!owner_.send(packet, request, index * settings_.mtu)) {
    if (sending_ == 0) fail(IBV_WC_LOC_PROT_ERR);  // Else the earlier ones complete first.
    return false;
  }
  const bool will_be_answered = packet.asks_for_ack || packet.fetches();
  if (will_be_answered && next_ == highest_ && !timed_packet_) timed_packet_ = {next_, now};
  unasked_ = will_be_answered ? 0 : unasked_ + 1;
  next_ += packets;
  highest_ = std::max(highest_, next_);
  if (packet.fetches()) unanswered_.push_back(next_);
  if (next_ == begun.end) ++sending_;

  if (!is_reliable()) {
    acknowledge(next_, now);
  } else if (!timeout_at_) {
    start_timers(now);
  }
  return true;
}

bool Requester::has_room_for(const SendRequest& request, std::uint32_t packets, Time now) {
  if (!is_reliable()) {
    if (!pacer_.take(packets, now)) resume_at_ = pacer_.next();
    return !resume_at_;
  }
  if (request.fetches() && unanswered_.size() >= std::max(settings_.read_depth, 1U)) return false;
  // It never stops after a packet that will not be answered, even if the window has just shrunk.
  return next_ == acknowledged_ || unasked_ != 0 ||
         next_ + packets - acknowledged_ <= window_.size();
}

Packet Requester::packet_of(const SendRequest& request, std::uint32_t packets) const {
  const Begun& begun = begun_[sending_];
  const std::uint64_t offset = (next_ - begun.first) * settings_.mtu;
  const auto size = static_cast<std::uint32_t>(
      std::min(request.length - offset, std::uint64_t{packets} * settings_.mtu));

  Packet packet{{operation_of(request)}, settings_.service};
  packet.psn = wrap(next_);
  packet.shared_queue = request.target;
  packet.address = request.remote_address + offset;
  packet.rkey = request.rkey;
  if (packet.fetches()) {
    packet.asks_for_ack = true;
    packet.length = size;
    const bool swaps = packet.operation == Operation::kCompareSwap;
    packet.swap_or_add = swaps ? request.swap : request.compare_or_add;
    packet.compare = swaps ? request.compare_or_add : 0;
    return packet;
  }

  packet.position = position_of(next_ - begun.first, begun.end - begun.first);
  packet.length = static_cast<std::uint32_t>(request.length);
  packet.payload_size = size;
  if (packet.is_last()) {
    if (request.has_immediate()) packet.extra = Extra::kImmediate;
    if (request.opcode == IBV_WR_SEND_WITH_INV && is_reliable()) packet.extra = Extra::kInvalidate;
    packet.immediate = request.immediate;
    packet.is_solicited =
        request.has(IBV_SEND_SOLICITED) && (request.is_send() || request.has_immediate());
  }
  const bool fills_window = next_ + 1 - acknowledged_ >= window_.size();
  packet.asks_for_ack =
      is_reliable() && (packet.is_last() || fills_window || unasked_ >= window_.size() / 4);
  return packet;
}

// ---- Answers ----

Drop Requester::on_response(const Packet& packet, Time now) {
  const std::uint64_t psn = unwrap(packet.psn, acknowledged_);
  const bool is_plain = packet.operation == Operation::kAcknowledge;
  const bool is_nak = is_plain && packet.syndrome != Syndrome::kAck;
  if (begun_.empty() || psn < acknowledged_) return "it answers a packet that is acknowledged";
  if (psn > highest_ || (psn == highest_ && !is_nak))
    return "it answers a packet that was not sent";
  if (is_nak) return on_nak(packet, psn, now);

  if (acknowledge_before(is_plain ? psn + 1 : psn, now)) {
    return is_plain ? nullptr : on_fetched(packet, now);
  }
  on_loss("a response was lost", now);
  return "a response before it is missing";
}

// Only its own response acknowledges a READ or an atomic, so this stops at one.
bool Requester::acknowledge_before(std::uint64_t psn, Time now) {
  while (acknowledged_ < psn && !owner_.request(0).fetches()) {
    acknowledge(std::min(psn, begun_.front().end), now);
  }
  return acknowledged_ == psn;
}

// `end` lies within the oldest request.
void Requester::acknowledge(std::uint64_t end, Time now) {
  window_.grow(static_cast<std::uint32_t>(end - acknowledged_));
  acknowledged_ = end;
  next_ = std::max(next_, end);
  while (!unanswered_.empty() && unanswered_.front() <= end) unanswered_.pop_front();
  if (timed_packet_ && timed_packet_->first < end) {
    const Duration sample = now - std::exchange(timed_packet_, std::nullopt)->second;
    round_trip_ = round_trip_ == Duration() ? sample : (7 * round_trip_ + sample) / 8;
  }
  if (retries_ != 0) lossy_until_ = now + kLossyTime;
  retries_ = 0;
  rnr_retries_ = 0;
  has_gone_back_ = false;
  timeout_at_.reset();
  if (acknowledged_ < highest_ && !resume_at_) start_timers(now);

  if (end != begun_.front().end) return;
  if (owner_.request(0).fetches()) --fetches_;
  if (sending_ != 0) --sending_;
  begun_.pop_front();
  owner_.complete(IBV_WC_SUCCESS);
}

Drop Requester::on_fetched(const Packet& packet, Time now) {
  const SendRequest& request = owner_.request(0);
  const std::uint64_t offset = (acknowledged_ - begun_.front().first) * settings_.mtu;
  const bool is_atomic = packet.operation == Operation::kAtomicAcknowledge;
  const bool fits = is_atomic
                        ? request.is_atomic()
                        : request.opcode == IBV_WR_RDMA_READ &&
                              packet.payload_size ==
                                  std::min<std::uint64_t>(settings_.mtu, request.length - offset);
  if (!fits) return "it does not fit the request that it answers; do both ends have one path MTU?";
  if (owner_.place(request, offset,
                   is_atomic ? std::as_bytes(std::span(&packet.original, 1)) : packet.bytes())) {
    acknowledge(acknowledged_ + 1, now);
  } else {
    fail(IBV_WC_LOC_PROT_ERR);
  }
  return nullptr;
}

Drop Requester::on_nak(const Packet& packet, std::uint64_t psn, Time now) {
  const auto code = static_cast<NakCode>(packet.detail);
  const bool is_rnr = packet.syndrome == Syndrome::kReceiverNotReady;
  if (!is_rnr && (packet.syndrome != Syndrome::kNak || code > NakCode::kOperationError)) {
    return "its syndrome is unknown";
  }
  const bool is_next = acknowledge_before(psn, now);
  if (acknowledged_ == highest_) return nullptr;

  if (!is_rnr && code != NakCode::kSequenceError && psn < begun_.front().end) {
    fail(code == NakCode::kInvalidRequest ? IBV_WC_REM_INV_REQ_ERR
         : code == NakCode::kAccessError  ? IBV_WC_REM_ACCESS_ERR
                                          : IBV_WC_REM_OP_ERR);
  } else if (is_rnr && is_next) {
    on_receiver_not_ready(packet.detail, now);
  } else {
    on_loss(is_next ? "the peer missed a packet" : "a response was lost", now);
  }
  return nullptr;
}

void Requester::on_receiver_not_ready(std::uint8_t timer, Time now) {
  if (resume_at_) return;  // It is a copy.
  if (settings_.rnr_retry_count != kNoRnrLimit && rnr_retries_ == settings_.rnr_retry_count) {
    return fail(IBV_WC_RNR_RETRY_EXC_ERR);
  }
  if (rnr_retries_++ == 0) first_rnr_ = now;
  owner_.on_rnr_wait(rnr_retries_ == 1, now - first_rnr_, rnr_delay(timer));
  retries_ = 0;
  has_gone_back_ = false;
  timeout_at_.reset();
  resume_at_ = now + rnr_delay(timer);
  window_.halve();
  go_back("the peer had no receive");
}

// ---- Loss and congestion ----

void Requester::on_congestion() {
  if (acknowledged_ < halved_until_) return;
  halved_until_ = highest_;
  window_.halve();
  pacer_.halve();
}

void Requester::on_overflow(Time now) {
  if (acknowledged_ == highest_) return;
  lossy_until_ = now + kLossyTime;
  on_congestion();
  if (timeout_at_) probe_at_ = std::min(probe_at_, now + (probe_delay_ = kSoonestProbe));
}

// Every packet that follows a gap is a sign of the same loss.
void Requester::on_loss(const char* cause, Time now) {
  if (resume_at_ || std::exchange(has_gone_back_, true)) return;
  lossy_until_ = now + kLossyTime;
  window_.halve();
  retry(cause);
}

Time Requester::alarm() const {
  return resume_at_.value_or(timeout_at_ ? std::min(*timeout_at_, probe_at_) : Time::max());
}

void Requester::start_timers(Time now) {
  timeout_at_ = settings_.timeout ? now + *settings_.timeout : Time::max();
  probe_delay_ = std::max(4 * round_trip_, kSoonestProbe);
  probe_at_ = now < lossy_until_ ? now + probe_delay_ : Time::max();
}

void Requester::on_timers(Time now) {
  if (now < alarm()) return;
  if (resume_at_) return resume_at_.reset();
  if (now >= *timeout_at_) {
    window_.restart();
    return retry("no answer came in time");
  }
  probe_at_ = now + (probe_delay_ *= 2);
  window_.halve();
  go_back("no answer came soon, on a path that loses packets");
}

void Requester::retry(const char* cause) {
  if (retries_++ >= settings_.retry_count) return fail(IBV_WC_RETRY_EXC_ERR);
  timeout_at_.reset();
  go_back(cause);
}

void Requester::go_back(const char* cause) {
  next_ = acknowledged_;
  sending_ = unasked_ = 0;
  unanswered_.clear();
  timed_packet_.reset();
  owner_.on_retransmission(wrap(next_), cause);
}

void Requester::fail(ibv_wc_status status) {
  forget();
  owner_.complete(status);
}

void Requester::forget() {
  begun_.clear();
  unanswered_.clear();
  sending_ = fetches_ = 0;
  acknowledged_ = next_ = highest_;
  resume_at_.reset();
  timeout_at_.reset();
}

}  // namespace verbena::device::roce
