#include "device/verbs/completion_queue.hpp"

#include <bit>
#include <thread>

#include "device/os/pending_setup.hpp"
#include "device/os/waiting.hpp"

namespace verbena::device {
namespace {

// A program that waits for events polls in vain once or twice between them. One that goes on is
// spinning, and takes over its sources.
constexpr std::uint32_t kPollsBeforeSpinning = 4;
// What it waits for may be a thread that needs this core.
constexpr std::uint32_t kPollsPerYield = 256;
constexpr std::uint32_t kCostlyPollsPerYield = 32;  // Each is a system call.
// Long enough for a peer to copy a megabyte into fresh pages between two messages.
constexpr auto kLongestWatch = std::chrono::microseconds(500);
constexpr int kPollsPerLook = 16;

// An event of any queue ends every watch, since the watching thread may be the one to handle it.
std::atomic<unsigned> events_raised;

constexpr std::uint64_t kTimestamps =
    IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK;

std::uint32_t flags_of(const ibv_cq_init_attr_ex& wish) {
  return (wish.comp_mask & IBV_CQ_INIT_ATTR_MASK_FLAGS) != 0 ? wish.flags : 0;
}

}  // namespace

ibv_comp_channel* CompletionChannel::create(ibv_context* context) {
  objects::find<Context>(context);
  auto channel = std::make_shared<CompletionChannel>();
  channel->channel_ = {context, channel->events_.fd()};
  return objects::add(channel, {context});
}

CompletionQueue* CompletionChannel::take_event() {
  return events_.take([](CompletionQueue* queue) { queue->on_event_taken(); }).value_or(nullptr);
}

ibv_cq_ex* CompletionQueue::create(ibv_context* context, const ibv_cq_init_attr_ex& wish) {
  constexpr std::uint32_t kKnownFlags =
      IBV_CREATE_CQ_ATTR_SINGLE_THREADED | IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN;
  require(wish.comp_vector < limits::kCompletionVectors, EINVAL, "no such completion vector");
  require((wish.comp_mask & ~IBV_CQ_INIT_ATTR_MASK_FLAGS) == 0 &&
              (flags_of(wish) & ~kKnownFlags) == 0 &&
              (wish.wc_flags & ~(kTimestamps | IBV_WC_STANDARD_FLAGS)) == 0,
          EOPNOTSUPP, "a feature of the completion queue is not supported");
  const auto queue = std::make_shared<CompletionQueue>(objects::find<Context>(context), wish);
  return objects::add(queue, {context, wish.channel});
}

CompletionQueue::CompletionQueue(const std::shared_ptr<Context>& owner,
                                 const ibv_cq_init_attr_ex& wish)
    : ibv_cq_ex{owner->c(), wish.channel, wish.cq_context},
      stamps_time_((wish.wc_flags & kTimestamps) != 0),
      ignores_overrun_((flags_of(wish) & IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN) != 0),
      async_events_(owner, {.cq = ibv_cq_ex_to_cq(this)}),
      channel_(objects::find_unless_null<CompletionChannel>(wish.channel)) {
  resize(static_cast<int>(wish.cqe));
}

void CompletionQueue::resize(int entries) {
  require(entries > 0 && entries <= int{limits::kCompletions}, EINVAL,
          "the number of completions is out of range");
  const std::uint32_t capacity = std::bit_ceil(static_cast<std::uint32_t>(entries) + 1) - 1;
  auto ring = std::make_unique_for_overwrite<Completion[]>(capacity + 1);
  const std::scoped_lock lock(mutex_);
  require(count_ <= static_cast<std::uint32_t>(entries), EINVAL,
          "the queue holds more completions than that");
  for (std::uint32_t i = 0; i < count_; ++i) ring[i] = at(i);
  ring_ = std::move(ring);
  first_ = 0;
  capacity_ = capacity;
  cqe = static_cast<int>(capacity);
}

bool CompletionQueue::push(const Completion& completion) {
  const std::scoped_lock lock(mutex_);
  if (count_ == capacity_ && ignores_overrun_) pop();
  if (has_overrun_ || count_ == capacity_) {
    if (!std::exchange(has_overrun_, true)) {
      explain(name(), ": a completion queue of ", capacity_,
              " overruns at a completion of queue pair ", Hex{completion.wc.qp_num}, " (wr_id ",
              completion.wc.wr_id,
              "); poll it sooner, or make it as large as the queues that it serves");
      async_events_.raise(IBV_EVENT_CQ_ERR);
    }
    return false;
  }
  Completion& entry = at(count_) = completion;
  if (stamps_time_) stamp(entry);
  count_.store(count_ + 1, std::memory_order_release);
  notify(entry);
  return true;
}

// The wall clock can be set back, but a queue's stamps never go back.
void CompletionQueue::stamp(Completion& completion) {
  const std::chrono::nanoseconds wall_clock = std::chrono::system_clock::now().time_since_epoch();
  last_wall_clock_ = std::max<std::uint64_t>(last_wall_clock_, wall_clock.count());
  completion.wall_clock = last_wall_clock_;
  completion.timestamp = Clock::now().time_since_epoch().count();
}

void CompletionQueue::notify(const Completion& completion) {
  const bool is_urgent = completion.is_solicited || completion.wc.status != IBV_WC_SUCCESS;
  if (armed_for_ == Arming::kNothing || (armed_for_ == Arming::kSolicited && !is_urgent)) return;
  set_arming(Arming::kNothing);
  if (!channel_) return;
  channel_->events_.push(this);
  ++events_raised;
}

void CompletionQueue::set_arming(Arming arming) {
  const bool was_armed = armed_for_.exchange(arming) != Arming::kNothing;
  armed_queues_ += int{is_armed()} - int{was_armed};
}

// Valid until the next push. An emptied ring starts over, so a large one stays mostly untouched.
const Completion& CompletionQueue::pop() {
  const Completion& completion = at(0);
  if (completion.free_count != nullptr) {
    completion.free_count->store(completion.places_freed, std::memory_order_release);
  }
  if (completion.observer != nullptr) completion.observer->on_polled(completion.places_freed);
  count_.store(count_ - 1, std::memory_order_release);
  first_ = count_ == 0 ? 0 : first_ + 1;
  return completion;
}

void CompletionQueue::purge(std::uint32_t queue_pair) {
  const std::scoped_lock lock(mutex_);
  std::uint32_t kept = 0;
  for (std::uint32_t i = 0; i < count_; ++i) {
    if (at(i).wc.qp_num != queue_pair) at(kept++) = at(i);
  }
  count_ = kept;
}

bool CompletionQueue::has_completions() {
  polls_.store(polls() + 1, std::memory_order_relaxed);
  if (count_ == 0) deferred_work_.catch_up();
  if (has_seen_burst_.load(std::memory_order_relaxed)) {
    has_seen_burst_.store(false, std::memory_order_relaxed);
    sources_.for_each(&PollSource::poll);
  }
  if (count_ != 0) {
    has_event_for_old_completion_.store(false, std::memory_order_relaxed);
    PendingSetup::yield_to_any();
    return true;
  }
  const std::uint32_t polls = idle_polls_.load(std::memory_order_relaxed) + 1;
  idle_polls_.store(polls, std::memory_order_relaxed);
  if (polls >= kPollsBeforeSpinning) sources_.for_each(&PollSource::poll);
  if (count_ != 0) {
    idle_polls_.store(kPollsBeforeSpinning, std::memory_order_relaxed);
    return true;
  }
  if (polls % (is_fed_locally_ ? kPollsPerYield : kCostlyPollsPerYield) == 0)
    std::this_thread::yield();
  return false;
}

int CompletionQueue::poll(std::span<ibv_wc> into) {
  if (!has_completions()) return 0;
  const std::scoped_lock lock(mutex_);
  const std::size_t taken = std::min<std::size_t>(into.size(), count_);
  for (ibv_wc& wc : into.first(taken)) wc = pop().wc;
  return static_cast<int>(taken);
}

bool CompletionQueue::start_cursor() {
  cursor_mutex_.lock();
  if (advance_cursor()) return true;
  cursor_mutex_.unlock();
  return false;
}

bool CompletionQueue::advance_cursor() {
  if (!has_completions()) return false;
  const std::scoped_lock lock(mutex_);
  if (count_ == 0) return false;
  cursor_ = pop();
  status = cursor_.wc.status;
  wr_id = cursor_.wc.wr_id;
  return true;
}

void CompletionQueue::arm(bool solicited_only) {
  deferred_work_.catch_up();
  bool watches = false;
  {
    const std::scoped_lock lock(mutex_);
    set_arming(std::max(armed_for_.load(), solicited_only ? Arming::kSolicited : Arming::kAny));
    // The specification wants an event only for a new completion. Adapters raise one for any that
    // has not been polled, and UCX sleeps forever without it.
    for (std::uint32_t i = 0; i < count_ && is_armed(); ++i) notify(at(i));
    has_event_for_old_completion_.store(!is_armed(), std::memory_order_relaxed);
    watches = channel_ && is_fed_locally_ && count_ == 0 && spin_policy_.should_spin();
  }
  deferred_work_.catch_up();  // Of a post that another thread made meanwhile.
  if (watches) watch();
  idle_polls_.store(0, std::memory_order_relaxed);
  sources_.for_each(&PollSource::stop_polling);
}

void CompletionQueue::on_event_taken() {
  held_events_.add();
  if (!has_event_for_old_completion_.exchange(false)) return;
  explain(name(),
          " was armed while it held a completion, and then not polled. Most adapters raise "
          "an event for that, but the specification promises none; poll after ibv_req_notify_cq");
}

// An event that comes by way of a worker costs two wake-ups, and one that comes now costs none.
void CompletionQueue::watch() {
  const auto deadline = Clock::now() + kLongestWatch;
  const unsigned events_before = events_raised;
  ++watchers_;
  spin_until(
      [&] {
        for (int i = 0; i < kPollsPerLook && count_ == 0; ++i) sources_.for_each(&PollSource::poll);
        return count_ != 0 || events_raised != events_before;
      },
      kLongestWatch);
  --watchers_;
  const std::scoped_lock lock(mutex_);
  spin_policy_.note(count_ != 0 && Clock::now() < deadline);
}

void CompletionQueue::retire() {
  sources_.clear();
  const std::scoped_lock lock(mutex_);
  has_overrun_ = true;
  set_arming(Arming::kNothing);
  async_events_.withdraw();
  if (channel_) channel_->events_.withdraw([this](const auto* queue) { return queue == this; });
  channel_.reset();
}

void CompletionQueue::wait_for_acknowledgements() {
  held_events_.wait_for_none(name(), "ibv_ack_cq_events");
  async_events_.held().wait_for_none(name(), "ibv_ack_async_event");
}

}  // namespace verbena::device
