#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <mutex>

namespace verbena::device {

#ifdef __SANITIZE_THREAD__
using InlineMutex = std::mutex;  // Whose order of locking the sanitizer checks.
#else
// For the data path. A short message takes a dozen locks, and std::mutex calls into libc for each.
class InlineMutex {
 public:
  bool try_lock() {
    State free = State::kFree;
    return state_.compare_exchange_strong(free, State::kTaken, std::memory_order_acquire);
  }

  void lock() {
    if (!try_lock()) wait();
  }

  void unlock() {
    if (state_.exchange(State::kFree, std::memory_order_release) == State::kAwaited) wake_one();
  }

 private:
  enum class State : int { kFree, kTaken, kAwaited };

  [[gnu::cold]] void wait() {
    while (state_.exchange(State::kAwaited, std::memory_order_acquire) != State::kFree) {
      syscall(SYS_futex, &state_, FUTEX_WAIT_PRIVATE, State::kAwaited, nullptr);
    }
  }
  [[gnu::cold]] void wake_one() { syscall(SYS_futex, &state_, FUTEX_WAKE_PRIVATE, 1); }

  std::atomic<State> state_ = State::kFree;
};
#endif

// For a lock that is held during long copies. A thread that copies turn after turn would take a
// plain mutex again before any waiter has woken. Here the next in line is overtaken only briefly.
class FairMutex {
 public:
  static constexpr auto kLongWait = std::chrono::milliseconds(1);

  void lock() {
    if (awaited_since_.load(std::memory_order_relaxed) != kNobody || !mutex_.try_lock()) wait();
  }
  void unlock() { mutex_.unlock(); }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr Clock::time_point kNobody = Clock::time_point::max();

  [[gnu::cold]] void wait() {
    // Overtaking spares a short holder the time that the waiter takes to wake.
    const Clock::time_point now = Clock::now();
    if (now - kLongWait < awaited_since_.load() && mutex_.try_lock()) return;
    const std::scoped_lock is_next(turnstile_);
    awaited_since_ = now;
    mutex_.lock();
    awaited_since_ = kNobody;
  }

  InlineMutex mutex_;
  InlineMutex turnstile_;  // Held by the one thread that waits for `mutex_`.
  std::atomic<Clock::time_point> awaited_since_ = kNobody;
};

}  // namespace verbena::device
