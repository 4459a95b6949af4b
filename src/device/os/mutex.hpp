#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <mutex>

namespace verbena::device {

#ifdef __SANITIZE_THREAD__
using InlineMutex = std::mutex;  // Whose order of locking the sanitizer checks.
#else
// For the data path. A short message takes a dozen locks, and std::mutex calls into libc for each.
class InlineMutex {
 public:
  void lock() {
    State free = State::kFree;
    if (!state_.compare_exchange_strong(free, State::kTaken, std::memory_order_acquire)) wait();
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

}  // namespace verbena::device
