#include "device/os/copy_helper.hpp"

#include <pthread.h>
#include <sched.h>
#include <sys/resource.h>

#include "device/os/annotations.hpp"
#include "device/os/waiting.hpp"

namespace verbena::device {
namespace {

// The next copy of a series comes sooner than a sleeping thread could wake.
constexpr auto kHelperLinger = std::chrono::microseconds(100);
// How long it stays away from work that it does not speed up.
constexpr auto kRest = std::chrono::milliseconds(50);
// A helper that is this much slower than the caller has lost its core to someone.
constexpr auto kHelperStall = std::chrono::milliseconds(1);
constexpr int kRestPerStall = 8;
// A part that takes so few faults, but some, has met a fresh huge page.
constexpr long kMostHugeFaults = 2;

long faults_of_this_thread() {
  rusage usage{};
  getrusage(RUSAGE_THREAD, &usage);
  return usage.ru_minflt;
}

}  // namespace

void CopyHelper::start() {
  state_ = State::kAwake;
  avoided_core_ = -1;
  thread_ = std::thread([this] { help(); });
}

void CopyHelper::stop() {
  if (!thread_.joinable()) return;
  state_ = State::kStopping;
  state_.notify_one();
  thread_.join();
}

bool CopyHelper::share(std::uint16_t parts, const Task& task) {
  const bool is_alone = callers_++ == 0;
  // A program that copies on several threads has spread the work itself.
  if (!is_alone) rests_until_ = Clock::now() + kRest;
  const bool has_help =
      is_alone && thread_.joinable() && Clock::now() >= rests_until_.load() && keep_off_this_core();
  const bool is_done = has_help ? work_together(parts, task) : task(0, parts);
  --callers_;
  return is_done;
}

// The scheduler likes to wake a thread on its waker's core, where this one is of no use.
bool CopyHelper::keep_off_this_core() {
  const int core = sched_getcpu();
  if (core == avoided_core_) return core >= 0;
  cpu_set_t others;
  if (sched_getaffinity(0, sizeof others, &others) != 0) return false;
  CPU_CLR(core, &others);
  if (CPU_COUNT(&others) == 0 ||
      pthread_setaffinity_np(thread_.native_handle(), sizeof others, &others) != 0) {
    return false;
  }
  avoided_core_ = core;
  return true;
}

bool CopyHelper::work_together(std::uint16_t parts, const Task& task) {
  task_ = &task;
  parts_helped_ = 0;
  has_failed_ = false;
  unclaimed_ = {0, parts};
  if (State asleep = State::kAsleep; state_.compare_exchange_strong(asleep, State::kAwake)) {
    state_.notify_one();
  }

  const auto began = Clock::now();
  std::size_t own_parts = 0;
  for (; const auto part = claim(End::kFirst); ++own_parts) {
    if (!task(*part, *part + 1)) has_failed_ = true;
  }
  const auto finished = Clock::now();
  wait_until([&] { return own_parts + parts_helped_ == parts; });
  const auto now = Clock::now();
  if (const auto stall = (now - finished) - (finished - began); stall > kHelperStall) {
    rests_until_ = now + kRestPerStall * stall;
  }
  return !has_failed_;
}

std::optional<std::size_t> CopyHelper::claim(End end) {
  for (Range seen = unclaimed_; seen.first != seen.end;) {
    Range rest = seen;
    const std::size_t part = end == End::kFirst ? rest.first++ : --rest.end;
    if (unclaimed_.compare_exchange_weak(seen, rest)) return part;
  }
  return std::nullopt;
}

bool CopyHelper::has_work() const {
  const Range open = unclaimed_;
  return open.first != open.end;
}

void CopyHelper::help_with(std::size_t part) {
  const long faults_before = faults_of_this_thread();
  if (!(*task_)(part, part + 1)) has_failed_ = true;
  // Two threads that meet the same one both clear a page, which is most of the work.
  if (const long faults = faults_of_this_thread() - faults_before;
      faults != 0 && faults <= kMostHugeFaults) {
    rests_until_ = Clock::now() + kRest;
  }
  ++parts_helped_;
}

void CopyHelper::help() {
  const Unobserved unobserved;
  pthread_setname_np(pthread_self(), "verbena0-copy");
  while (state_ != State::kStopping) {
    if (const auto part = claim(End::kLast)) {
      help_with(*part);
    } else if (!spin_until([this] { return has_work(); }, kHelperLinger)) {
      // A caller that this misses does its copy alone, and the next one wakes us.
      State awake = State::kAwake;
      state_.compare_exchange_strong(awake, State::kAsleep);
      state_.wait(State::kAsleep);
    }
  }
}

}  // namespace verbena::device
