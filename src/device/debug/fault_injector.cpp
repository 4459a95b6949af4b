#include "device/debug/fault_injector.hpp"

#include <bit>

#include "device/debug/packet_faults.hpp"
#include "device/debug/trace.hpp"
#include "device/verbs/device.hpp"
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
// A datagram that no other follows leaves after this.
constexpr std::chrono::milliseconds kLongestOvertaking(100);

unsigned operation_of(const SendRequest& request) {
  if (request.is_local()) return 0;
  if (request.fetches()) return request.is_atomic() ? faults::kAtomic : faults::kRead;
  return request.is_send() ? faults::kSend : faults::kWrite;
}

}  // namespace

std::unique_ptr<FaultHooks> make_fault_hooks(QueuePair& owner, Transport& transport) {
  faults::ProcessFaults* process = faults::ProcessFaults::instance();
  return process != nullptr ? std::make_unique<FaultInjector>(owner, transport, *process) : nullptr;
}

FaultInjector::FaultInjector(QueuePair& owner, Transport& transport, faults::ProcessFaults& process)
    : owner_(owner),
      transport_(transport),
      process_(process),
      ordinal_(process.plan().next_queue_pair()),
      planned_(std::bit_ceil(owner.setup().capacity.max_send_wr)) {
  const std::vector<Fault>& all = process.plan().faults();
  for (std::size_t i = 0; i < all.size(); ++i) {
    if (!all[i].is_process_wide() && process.plan().concerns_this_process(all[i]) &&
        (all[i].queue_pair == 0 || all[i].queue_pair == ordinal_)) {
      triggers_.push_back(faults::make_trigger(all, i, process.plan().seed(), ordinal_));
    }
  }
  process.listen_to_port([weak = owner.weak_from_this()](bool /*is_up*/) {
    const auto queue_pair = weak.lock();
    if (queue_pair) queue_pair->wake_soon();
    return queue_pair != nullptr;
  });
}

bool FaultInjector::is_reliable() const {
  return owner_.setup().type != IBV_QPT_UC && owner_.setup().type != IBV_QPT_UD;
}

// Only what a fabric could do to this type of queue pair.
bool FaultInjector::can_happen(const Fault& fault, bool takes_receive) const {
  if (fault.is_for_packets()) {
    return !Device::instance().settings().uses_roce &&
           ((fault.kind == Kind::kLose && !is_reliable()) ||
            (fault.kind == Kind::kReorder && owner_.setup().type == IBV_QPT_UD));
  }
  if (fault.kind == Kind::kRnr) return is_reliable();
  if (fault.status == IBV_WC_RNR_RETRY_EXC_ERR && !takes_receive) return false;
  return !fault.has_remote_status() || is_reliable();
}

void FaultInjector::on_connected() {
  for (faults::Trigger& trigger : triggers_) trigger.start(Clock::now());
  on_timer();
}

bool FaultInjector::is_due(faults::Trigger& trigger, unsigned operation, std::uint64_t bytes,
                           std::string_view name) {
  return (trigger.fault().operations & operation) != 0 && trigger.take(bytes, Clock::now()) &&
         process_.plan().fire(trigger.fault(), owner_.number(),
                              concat("at operation ", trigger.count(), " of queue pair ", ordinal_,
                                     ", a ", name, " of ", bytes, " bytes"));
}

void FaultInjector::on_posted(std::uint32_t position, const SendRequest& request) {
  const Clock::time_point now = Clock::now();
  RequestFaults& planned = planned_at(position) = {.not_before = now};
  if (owner_.state() == IBV_QPS_ERR) return;
  const bool takes_receive = request.is_send() || request.opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
  for (faults::Trigger& trigger : triggers_) {
    const Fault& fault = trigger.fault();
    if (!can_happen(fault, takes_receive)) continue;
    const double jitter = fault.kind == Kind::kJitter ? trigger.draw() : 1;
    if (!is_due(trigger, operation_of(request), request.length, name_of(request.opcode))) continue;
    if (fault.kind == Kind::kDelay || fault.kind == Kind::kJitter) {
      planned.not_before += std::chrono::ceil<Clock::duration>(*fault.time * jitter);
    } else if (fault.kind == Kind::kBandwidth) {
      planned.not_before += process_.schedule(request.length, fault.bytes, now) - now;
    } else if (fault.kind == Kind::kLateCompletion) {
      planned.lateness = fault.time.value_or(kUsualLateness);
    } else if (fault.kind == Kind::kFail) {
      planned.failure = &fault;
    } else if (fault.is_episode()) {
      planned.episode = &fault;
    } else {
      (fault.kind == Kind::kLose ? planned.is_lost : planned.is_overtaken) = true;
    }
  }
}

SendGate FaultInjector::gate_send(std::uint32_t position, bool is_oldest) {
  RequestFaults& planned = planned_at(position);
  if (Clock::now() < planned.not_before) {
    owner_.wake_at(planned.not_before);
    return {SendGate::kWait};
  }
  if ((planned.episode || planned.failure || planned.is_lost) && !is_oldest)
    return {SendGate::kWait};
  if (planned.episode != nullptr) begin_episode(*std::exchange(planned.episode, nullptr));
  review_silence();
  if (is_cut_ || is_silent_) return gate_without_link(is_oldest);
  if (planned.failure != nullptr) {
    owner_.note_cause("the fault '", planned.failure->text, "' says so");
    return {SendGate::kComplete, planned.failure->status};
  }
  if (planned.is_lost) return {SendGate::kComplete};
  return {};
}

SendGate FaultInjector::gate_without_link(bool is_oldest) {
  if (!is_oldest) return {SendGate::kWait};
  if (!is_reliable()) return {SendGate::kComplete};
  if (!is_cut_) {
    if (!stalled_since_) stalled_since_ = Clock::now();
    const auto patience = retry_time(owner_.attributes().timeout, owner_.attributes().retry_cnt);
    const Clock::time_point deadline = patience ? *stalled_since_ + *patience : kNever;
    owner_.wake_at(deadline);
    if (Clock::now() < deadline) return {SendGate::kWait};
  }
  owner_.note_cause(is_cut_ ? "a fault has cut the link"
                            : "a fault has kept the link silent for all the retries");
  return {SendGate::kComplete, IBV_WC_RETRY_EXC_ERR};
}

PacketFate FaultInjector::gate_packet(PacketKind kind, std::uint32_t bytes) {
  return faults::choose_fate(triggers_, process_.plan(), kind, bytes, owner_.number(),
                             [this] { return concat("queue pair ", ordinal_); });
}

std::optional<ibv_wc_status> FaultInjector::send_datagram(std::uint32_t position) {
  const SendRequest& request = owner_.sends().at(position);
  if (overtaken_ && overtaken_->is_passed) send_overtaken();
  if (overtaken_ && overtaken_->is_passed) return std::nullopt;
  const SendGate gate = gate_send(position, true);
  if (gate.action == SendGate::kWait) return std::nullopt;
  if (gate.action == SendGate::kComplete) return gate.status;
  if (KeyRefs refs; planned_at(position).is_overtaken && !overtaken_ &&
                    request.length <= limits::kDatagram &&
                    request.add_to(refs, owner_.setup().domain)) {
    overtaken_ = {request, std::vector<std::byte>(request.length + 1),
                  Clock::now() + kLongestOvertaking};
    gather(refs.pieces(), std::span(overtaken_->payload).first(request.length));
    overtaken_->request.inline_data = overtaken_->payload.data();
    owner_.wake_at(overtaken_->due);
    return IBV_WC_SUCCESS;
  }
  const std::optional<ibv_wc_status> status = transport_.send_datagram(request);
  if (status && overtaken_) send_overtaken();
  return status;
}

void FaultInjector::send_overtaken() {
  overtaken_->is_passed = true;
  overtaken_->due = Clock::now() + std::chrono::milliseconds(1);
  if (transport_.send_datagram(overtaken_->request)) {
    overtaken_.reset();
  } else {
    owner_.wake_at(overtaken_->due);
  }
}

void FaultInjector::begin_episode(const Fault& fault) {
  const Clock::time_point end = faults::end_of(fault, Clock::now());
  if (fault.kind == Kind::kPortDown) {
    process_.take_port_down(end);
  } else if (fault.kind == Kind::kSilence || !is_reliable()) {
    silent_until_ = std::max(silent_until_, end);
  } else {
    is_cut_ = true;
    transport_.cut();
  }
}

void FaultInjector::review_silence() {
  const Clock::time_point now = Clock::now();
  if (now < silent_until_) owner_.wake_at(silent_until_);
  const bool is_silent = now < silent_until_ || process_.is_port_down();
  if (std::exchange(is_silent_, is_silent) == is_silent) return;
  stalled_since_.reset();
  transport_.set_paused(is_silent);
}

ibv_wc_status FaultInjector::gate_receive(std::uint64_t bytes, bool is_retry) {
  if (!is_retry) arrival_failure_ = nullptr;
  bool is_unready = false;
  for (faults::Trigger& trigger : std::span(triggers_).first(is_retry ? 0 : triggers_.size())) {
    const Fault& fault = trigger.fault();
    if (!can_happen(fault, true) || fault.has_remote_status() || fault.is_for_packets() ||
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
bool FaultInjector::holds_back(std::uint32_t position, const Completion& completion) {
  if (completion.wc.status != IBV_WC_SUCCESS) {
    release_completions();
    return false;
  }
  const RequestFaults& planned = planned_at(position);
  // The reply may have passed the acknowledgement.
  const Clock::duration lateness = last_receive_ > planned.not_before
                                       ? std::min<Clock::duration>(planned.lateness, kAfterReply)
                                       : planned.lateness;
  if (held_.empty() && lateness == Clock::duration()) return false;
  held_.push_back({completion, Clock::now() + lateness});
  owner_.wake_at(held_.front().due);
  return true;
}

void FaultInjector::on_received() {
  // What the last receive set free is late enough. On a busy host the timer may come much later,
  // and a program that goes on meanwhile would fill its send queue.
  release_completions(last_receive_ + kAfterReply);
  last_receive_ = Clock::now();
  for (Held& held : held_) held.due = std::min(held.due, last_receive_ + kAfterReply);
  if (!held_.empty()) owner_.wake_at(held_.front().due);
}

void FaultInjector::release_completions(Clock::time_point due_by) {
  for (; !held_.empty() && held_.front().due <= due_by; held_.pop_front()) {
    trace::mark(owner_.number(), "completion", "late completion",
                concat("wr_id ", held_.front().completion.wc.wr_id));
    owner_.deliver(*owner_.setup().send_cq, held_.front().completion);
  }
  if (!held_.empty()) owner_.wake_at(held_.front().due);
}

void FaultInjector::on_timer() {
  const Clock::time_point now = Clock::now();
  release_completions(now);
  for (faults::Trigger& trigger :
       std::span(triggers_).first(owner_.can_receive() ? triggers_.size() : 0)) {
    if (trigger.rings(now) && process_.plan().fire(trigger.fault(), owner_.number(),
                                                   concat("on time, on queue pair ", ordinal_))) {
      begin_episode(trigger.fault());
    }
    owner_.wake_at(trigger.alarm());
  }
  review_silence();
  if (owner_.state() == IBV_QPS_ERR) overtaken_.reset();
  if (overtaken_ && now >= overtaken_->due) send_overtaken();
  if (overtaken_) owner_.wake_at(overtaken_->due);
}

void FaultInjector::reset() {
  overtaken_.reset();
  held_.clear();
  silent_until_ = unready_until_ = {};
  stalled_since_.reset();
  is_cut_ = false;
}

}  // namespace verbena::device
