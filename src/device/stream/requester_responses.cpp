// How requests end: by the peer's answers, or by its silence.

#include "device/stream/requester.hpp"
#include "device/verbs/qp_attributes.hpp"

namespace verbena::device {
namespace {

constexpr std::uint8_t kEndlessRnrRetries = 7;
constexpr auto kFirstRetry = std::chrono::microseconds(50);
constexpr auto kNotConnectedRetry = std::chrono::milliseconds(1);
constexpr auto kLostPeerDelay = std::chrono::milliseconds(100);
constexpr auto kUnreliablePatience = std::chrono::seconds(2);
// Silence is counted in checks rather than time, so that our own stalls are not held against the
// peer. The first check may come early, and the verdict is due within the retry time.
constexpr int kChecksPerRetryTime = 8;
// Beyond this, the peer's data on its own link only shows that ours is broken.
constexpr auto kLongestExcuse = std::chrono::seconds(5);

}  // namespace

Requester::Step Requester::complete(ibv_wc_status status) {
  if (is_idle()) mark_begun(++next_);
  fetched_ = 0;
  refusals_ = 0;
  if (!owner_.complete_send(status)) {
    halt();
    return Step::kWait;
  }
  if (!is_sending()) owner_.note_drained();
  return Step::kDone;
}

void Requester::rewind() {
  next_ = queue_.oldest();
  payload_sent_.reset();
  fetched_ = 0;
  fetches_under_way_ = 0;
  restarts_ = true;
}

void Requester::halt() {
  if (qp_link_) qp_link_->link->let_go(wire::Kind::kRequestData);
  rewind();
  begun_ = next_ = queue_.end();
  refusals_ = 0;
  retry_at_.reset();
  short_since_.reset();
  fails_at_retry_ = has_timed_out_ = false;
}

// An adapter would retry first. Programs count on that when a peer leaves with a message still on
// its way: what it acknowledged on its other queue pairs must complete before this error.
void Requester::fail_for_lost_peer() {
  const bool is_managed = qp_link_ ? qp_link_->is_managed : !may_dial_;
  if (is_managed || is_cut_ || has_timed_out_) {
    complete(IBV_WC_RETRY_EXC_ERR);
  } else {
    fails_at_retry_ = true;
    retry_after(kLostPeerDelay);
  }
}

void Requester::on_link_lost() {
  if (qp_link_) may_dial_ = !std::exchange(qp_link_, nullptr)->is_managed;
  if (!is_running() || !is_sending()) return;
  rewind();
  retry_at_.reset();
  if (is_reliable()) return fail_for_lost_peer();
  while (is_sending() && !queue_.at(next_).is_local()) complete(IBV_WC_SUCCESS);
  owner_.wake_soon();
}

bool Requester::on_response(wire::Kind kind, Bytes body) {
  if (kind == wire::Kind::kWelcome) {
    ack_total_ = wire::take<wire::AckTotal>(body).value_or(wire::AckTotal()).total.value();
    return qp_link_->is_welcome = true;
  }
  if (!is_running()) return true;
  if (kind == wire::Kind::kAck) {
    const auto ack = wire::take<wire::Ack>(body);
    return ack && on_ack(ack->requests.value());
  }
  if (kind == wire::Kind::kNak) {
    const auto nak = wire::take<wire::Nak>(body);
    return nak && on_nak(*nak, body);
  }
  const auto value = wire::take<Be64>(body);
  return kind == wire::Kind::kAtomicResult && value && on_atomic_result(value->value());
}

bool Requester::on_ack(std::uint32_t count) {
  const std::uint32_t known = std::min(count, acks_ahead_);
  acks_ahead_ -= known;
  for (count -= known; count != 0; --count) {
    if (!is_before(queue_.oldest(), next_)) return false;
    if (const SendRequest& request = queue_.at(queue_.oldest()); request.fetches()) {
      if (fetched_ != request.length) return false;
      --fetches_under_way_;
    }
    ++ack_total_;
    complete(IBV_WC_SUCCESS);
  }
  return true;
}

// It may come after the kAck, be meant for an earlier link, or overtake what a fetch brings.
bool Requester::on_ack_across(Bytes body) {
  const auto ack = wire::take<wire::AckTotal>(body);
  if (!ack) return false;
  std::uint32_t count = ack->total.value() - ack_total_;
  if (!is_running() || !is_before(queue_.oldest(), next_) || count > next_ - queue_.oldest()) {
    return true;
  }
  for (; count != 0 && !queue_.at(queue_.oldest()).fetches(); --count) {
    ++ack_total_;
    ++acks_ahead_;
    complete(IBV_WC_SUCCESS);
  }
  return true;
}

bool Requester::on_atomic_result(std::uint64_t value) {
  if (!is_before(queue_.oldest(), next_)) return false;
  const SendRequest& request = queue_.at(queue_.oldest());
  if (!request.is_atomic()) return false;
  if (KeyRefs refs; request.add_to(refs, owner_.setup().domain, 0, sizeof value) &&
                    fault_in(refs.pieces(), sizeof value, true)) {
    scatter(std::as_bytes(std::span(&value, 1)), refs.pieces());
    fetched_ = request.length;
    return true;
  }
  complete(IBV_WC_LOC_PROT_ERR);
  return true;
}

bool Requester::on_read_data(Input& input) {
  if (!is_running()) {
    input.take_buffered_data();
    return true;
  }
  if (!is_before(queue_.oldest(), next_)) return false;
  const SendRequest& request = queue_.at(queue_.oldest());
  if (request.opcode != IBV_WR_RDMA_READ || input.data_left() > request.length - fetched_) {
    return false;
  }
  std::optional<std::size_t> moved;
  if (KeyRefs refs; request.add_to(refs, owner_.setup().domain, fetched_, input.data_left())) {
    moved = input.move_data(refs.pieces());
  }
  if (moved) {
    fetched_ += *moved;
  } else {
    complete(IBV_WC_LOC_PROT_ERR);
    input.take_buffered_data();
  }
  return true;
}

bool Requester::on_nak(const wire::Nak& nak, Bytes cause) {
  if (!is_sending() || !is_reliable()) return false;
  rewind();
  const auto now = Clock::now();
  if (std::exchange(nak_code_, nak.code) != nak.code) refusals_ = 0;
  if (refusals_++ == 0) first_refusal_ = now;

  if (!cause.empty()) {
    owner_.note_cause("at the peer, ", std::string_view(reinterpret_cast<const char*>(cause.data()),
                                                        std::min(cause.size(), wire::kMaxCause)));
  }
  switch (nak.code) {
    case wire::NakCode::kNoReceive:
      on_no_receive(nak, now - first_refusal_);
      return true;
    case wire::NakCode::kHeld:
      if (now - first_refusal_ > wire::kLongestHold) {
        complete(IBV_WC_RNR_RETRY_EXC_ERR);
      } else {
        retry_after(kFirstRetry +
                    std::min<Clock::duration>((now - first_refusal_) / 2, kNotConnectedRetry));
      }
      return true;
    case wire::NakCode::kNotConnected:
      queue_.at(next_).transport_state |= kAvoidsDirectCopy;
      if (const auto limit = patience(); limit && now - first_refusal_ >= *limit) {
        owner_.note_cause("the peer's queue pair is not in RTR or RTS");
        complete(IBV_WC_RETRY_EXC_ERR);
      } else {
        retry_after(kNotConnectedRetry);
      }
      return true;
    case wire::NakCode::kGone:
      owner_.note_cause("the peer's queue pair is in the error state, or destroyed");
      fail_for_lost_peer();
      return true;
    case wire::NakCode::kInvalidRequest:
      complete(IBV_WC_REM_INV_REQ_ERR);
      return true;
    case wire::NakCode::kAccess:
      complete(IBV_WC_REM_ACCESS_ERR);
      return true;
    case wire::NakCode::kOperation:
      complete(IBV_WC_REM_OP_ERR);
      return true;
  }
  return false;
}

// Tries that nobody counts need not wait out a timer that may be 655 ms. Nor do any under the
// manager's timer, though the request then fails only when an adapter would have given up.
void Requester::on_no_receive(const wire::Nak& nak, Clock::duration waited) {
  const std::uint8_t retries = owner_.attributes().rnr_retry;
  const bool is_endless = retries == kEndlessRnrRetries;
  const bool is_managers = nak.rnr_timer == wire::Nak::kManagersTimer;
  const Clock::duration timer = rnr_delay(is_managers ? 0 : nak.rnr_timer);
  if (!is_endless && (is_managers ? waited >= retries * timer : refusals_ > retries)) {
    complete(IBV_WC_RNR_RETRY_EXC_ERR);
    return;
  }
  owner_.note_rnr_wait(refusals_ == 1, waited, timer);
  const Clock::duration soon = std::min(rnr_delay(nak.rnr_timer), kFirstRetry + waited / 2);
  retry_after(is_endless || is_managers ? soon : timer);
}

void Requester::retry_after(Clock::duration delay) {
  retry_at_ = Clock::now() + delay;
  owner_.wake_at(*retry_at_);
}

std::optional<Clock::duration> Requester::patience() const {
  if (!is_reliable()) return kUnreliablePatience;
  return retry_time(owner_.attributes().timeout, owner_.attributes().retry_cnt);
}

void Requester::watch_for_silence() {
  if (next_check_ || !is_sending()) return;
  const auto limit = patience();
  if (!limit) return;
  last_progress_ = qp_link_->link->progress();
  is_peer_busy_ = false;
  next_check_ = Clock::now() + *limit / kChecksPerRetryTime;
  owner_.wake_at(*next_check_);
}

void Requester::on_timer() {
  const auto now = Clock::now();
  if (retry_at_ && now >= *retry_at_) {
    retry_at_.reset();
    if (fails_at_retry_) complete(IBV_WC_RETRY_EXC_ERR);
  }
  if (next_check_ && now >= *next_check_) {
    next_check_.reset();
    const bool is_silent = qp_link_ && is_running() && is_sending() && !retry_at_ &&
                           qp_link_->link->progress() == last_progress_;
    silent_since_ = is_silent ? std::min(silent_since_, now) : kNever;
    const bool counts = is_silent && (!is_peer_busy_ || now - silent_since_ >= kLongestExcuse);
    silent_checks_ = counts ? silent_checks_ + 1 : 0;
    if (silent_checks_ == kChecksPerRetryTime - 1) {
      silent_since_ = kNever;
      silent_checks_ = 0;
      has_timed_out_ = true;
      qp_link_->link->close(ETIMEDOUT);
      return;
    }
  }
  advance();
  owner_.wake_at(std::min(retry_at_.value_or(kNever), next_check_.value_or(kNever)));
}

}  // namespace verbena::device
