#include "device/debug/fault_injector.hpp"

#include <bit>

#include "device/debug/trace.hpp"
#include "device/verbs/names.hpp"
#include "device/verbs/qp_attributes.hpp"
#include "device/verbs/queue_pair.hpp"

namespace verbena::device {
namespace {

using faults::Fault;
using faults::Kind;

// A send that gets no reply completes after this.
constexpr std::chrono::milliseconds kUsualLateness(50);
// Long enough for a program with two completion queues to see the reply first.
constexpr std::chrono::milliseconds kAfterReply(1);

unsigned operation_of(const SendRequest& request) {
  if (request.is_local()) return 0;
  if (request.fetches()) return request.is_atomic() ? faults::kAtomic : faults::kRead;
  return request.is_send() ? faults::kSend : faults::kWrite;
}

}  // namespace

std::unique_ptr<Saboteur> Saboteur::make(QueuePair& owner) {
  faults::Host* host = faults::Host::instance();
  return host != nullptr ? std::make_unique<Saboteur>(owner, *host) : nullptr;
}

Saboteur::Saboteur(QueuePair& owner, faults::Host& host)
    : owner_(owner),
      host_(host),
      ordinal_(host.plan().next_queue_pair()),
      fates_(std::bit_ceil(owner.setup().capacity.max_send_wr)) {
  const std::vector<Fault>& all = host.plan().faults();
  for (std::size_t i = 0; i < all.size(); ++i) {
    if (!all[i].is_process_wide() && (all[i].queue_pair == 0 || all[i].queue_pair == ordinal_)) {
      triggers_.push_back(faults::make_trigger(all, i, host.plan().seed(), ordinal_));
    }
  }
  host.listen_to_port([weak = owner.weak_from_this()](bool /*is_up*/) {
    const auto queue_pair = weak.lock();
    if (queue_pair) queue_pair->wake_soon();
    return queue_pair != nullptr;
  });
}

bool Saboteur::is_reliable() const {
  return owner_.setup().type != IBV_QPT_UC && owner_.setup().type != IBV_QPT_UD;
}

// Only what a fabric could do to this type of queue pair.
bool Saboteur::can_happen(const Fault& fault, bool takes_receive) const {
  if (fault.kind == Kind::kLose) return !is_reliable();
  if (fault.kind == Kind::kReorder) return owner_.setup().type == IBV_QPT_UD;
  if (fault.kind == Kind::kRnr) return is_reliable();
  if (fault.status == IBV_WC_RNR_RETRY_EXC_ERR && !takes_receive) return false;
  return !fault.has_remote_status() || is_reliable();
}

void Saboteur::on_connected() {
  for (faults::Trigger& trigger : triggers_) trigger.start(Clock::now());
  on_timer();
}

bool Saboteur::is_due(faults::Trigger& trigger, unsigned operation, std::uint64_t bytes,
                      std::string_view name) {
  return (trigger.fault().operations & operation) != 0 && trigger.take(bytes, Clock::now()) &&
         host_.plan().fire(trigger.fault(), owner_.number(),
                           concat("at operation ", trigger.count(), " of queue pair ", ordinal_,
                                  ", a ", name, " of ", bytes, " bytes"));
}

void Saboteur::on_posted(std::uint32_t position, const SendRequest& request) {
  const Clock::time_point now = Clock::now();
  Fate& fate = fate_at(position) = {.not_before = now};
  if (owner_.state() == IBV_QPS_ERR) return;
  const bool takes_receive = request.is_send() || request.opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
  for (faults::Trigger& trigger : triggers_) {
    const Fault& fault = trigger.fault();
    if (!can_happen(fault, takes_receive)) continue;
    const double jitter = fault.kind == Kind::kJitter ? trigger.draw() : 1;
    if (!is_due(trigger, operation_of(request), request.length, name_of(request.opcode))) continue;
    if (fault.kind == Kind::kDelay || fault.kind == Kind::kJitter) {
      fate.not_before += std::chrono::ceil<Clock::duration>(*fault.time * jitter);
    } else if (fault.kind == Kind::kBandwidth) {
      fate.not_before += host_.schedule(request.length, fault.bytes, now) - now;
    } else if (fault.kind == Kind::kLateCompletion) {
      fate.lateness = fault.time.value_or(kUsualLateness);
    } else if (fault.kind == Kind::kFail) {
      fate.failure = &fault;
    } else if (fault.is_episode()) {
      fate.episode = &fault;
    } else {
      (fault.kind == Kind::kLose ? fate.is_lost : fate.is_overtaken) = true;
    }
  }
}

Saboteur::Verdict Saboteur::judge(std::uint32_t position, bool is_oldest) {
  Fate& fate = fate_at(position);
  if (Clock::now() < fate.not_before) {
    owner_.wake_at(fate.not_before);
    return {Verdict::kWait};
  }
  if ((fate.episode || fate.failure || fate.is_lost) && !is_oldest) return {Verdict::kWait};
  if (fate.episode != nullptr) begin_episode(*std::exchange(fate.episode, nullptr));
  review_silence();
  if (is_cut_ || is_silent_) return judge_without_link(is_oldest);
  if (fate.failure != nullptr) {
    owner_.blame("the fault '", fate.failure->text, "' says so");
    return {Verdict::kEnd, fate.failure->status};
  }
  if (fate.is_lost) return {Verdict::kEnd};
  return {fate.is_overtaken ? Verdict::kLetOvertake : Verdict::kGo};
}

Saboteur::Verdict Saboteur::judge_without_link(bool is_oldest) {
  if (!is_oldest) return {Verdict::kWait};
  if (!is_reliable()) return {Verdict::kEnd};
  if (!is_cut_) {
    if (!stalled_since_) stalled_since_ = Clock::now();
    const auto patience = retry_time(owner_.attributes().timeout, owner_.attributes().retry_cnt);
    const Clock::time_point deadline = patience ? *stalled_since_ + *patience : kNever;
    owner_.wake_at(deadline);
    if (Clock::now() < deadline) return {Verdict::kWait};
  }
  owner_.blame(is_cut_ ? "a fault has cut the link"
                       : "a fault has kept the link silent for all the retries");
  return {Verdict::kEnd, IBV_WC_RETRY_EXC_ERR};
}

void Saboteur::begin_episode(const Fault& fault) {
  const Clock::time_point end = faults::end_of(fault, Clock::now());
  if (fault.kind == Kind::kPortDown) {
    host_.take_port_down(end);
  } else if (fault.kind == Kind::kSilence || !is_reliable()) {
    silent_until_ = std::max(silent_until_, end);
  } else {
    is_cut_ = true;
    owner_.transport().cut_links();
  }
}

void Saboteur::review_silence() {
  const Clock::time_point now = Clock::now();
  if (now < silent_until_) owner_.wake_at(silent_until_);
  const bool is_silent = now < silent_until_ || host_.is_port_down();
  if (std::exchange(is_silent_, is_silent) == is_silent) return;
  stalled_since_.reset();
  owner_.transport().on_silence_changed();
}

ibv_wc_status Saboteur::on_arrival(std::uint64_t bytes, bool is_retry) {
  if (!is_retry) arrival_failure_ = nullptr;
  bool is_unready = false;
  for (faults::Trigger& trigger : std::span(triggers_).first(is_retry ? 0 : triggers_.size())) {
    const Fault& fault = trigger.fault();
    if (!can_happen(fault, true) || fault.has_remote_status() ||
        !is_due(trigger, faults::kReceive, bytes, "receive")) {
      continue;
    }
    if (fault.kind == Kind::kFail) {
      arrival_failure_ = &fault;
    } else {
      is_unready = true;
      if (fault.length) unready_until_ = std::max(unready_until_, Clock::now() + *fault.length);
    }
  }
  if (is_unready || Clock::now() < unready_until_) return IBV_WC_RNR_RETRY_EXC_ERR;
  return arrival_failure_ != nullptr ? arrival_failure_->status : IBV_WC_SUCCESS;
}

// Completions keep their order, so those behind a late one are late too.
bool Saboteur::holds_back(std::uint32_t position, const Completion& completion) {
  if (completion.wc.status != IBV_WC_SUCCESS) {
    release_completions();
    return false;
  }
  const Fate& fate = fate_at(position);
  // The reply may have passed the acknowledgement.
  const Clock::duration lateness = last_receive_ > fate.not_before
                                       ? std::min<Clock::duration>(fate.lateness, kAfterReply)
                                       : fate.lateness;
  if (held_.empty() && lateness == Clock::duration()) return false;
  held_.push_back({completion, Clock::now() + lateness});
  owner_.wake_at(held_.front().due);
  return true;
}

void Saboteur::on_received() {
  // What the last receive set free is late enough. On a busy host the timer may come much later,
  // and a program that goes on meanwhile would fill its send queue.
  release_completions(last_receive_ + kAfterReply);
  last_receive_ = Clock::now();
  for (Held& held : held_) held.due = std::min(held.due, last_receive_ + kAfterReply);
  if (!held_.empty()) owner_.wake_at(held_.front().due);
}

void Saboteur::release_completions(Clock::time_point due_by) {
  for (; !held_.empty() && held_.front().due <= due_by; held_.pop_front()) {
    trace::mark(owner_.number(), "completion", "late completion",
                concat("wr_id ", held_.front().completion.wc.wr_id));
    owner_.deliver(*owner_.setup().send_cq, held_.front().completion);
  }
  if (!held_.empty()) owner_.wake_at(held_.front().due);
}

void Saboteur::on_timer() {
  const Clock::time_point now = Clock::now();
  release_completions(now);
  for (faults::Trigger& trigger :
       std::span(triggers_).first(owner_.can_receive() ? triggers_.size() : 0)) {
    if (trigger.rings(now) && host_.plan().fire(trigger.fault(), owner_.number(),
                                                concat("on time, on queue pair ", ordinal_))) {
      begin_episode(trigger.fault());
    }
    owner_.wake_at(trigger.alarm());
  }
  review_silence();
}

void Saboteur::reset() {
  held_.clear();
  silent_until_ = unready_until_ = {};
  stalled_since_.reset();
  is_cut_ = false;
}

}  // namespace verbena::device
