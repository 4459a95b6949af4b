#pragma once

#include <atomic>
#include <chrono>
#include <shared_mutex>
#include <thread>

namespace verbena::memory {

// A shared mutex that is held only briefly, and whose exclusive side is in a hurry: no one new
// shares it while that side waits. Neither side sleeps at first, since being woken takes longer.
class UrgentLock {
 public:
  void lock() {
    ++urgent_;
    const auto end = std::chrono::steady_clock::now() + kLongestSpin;
    while (!mutex_.try_lock()) {
      if (std::chrono::steady_clock::now() < end) continue;
      mutex_.lock();
      break;
    }
    is_taken_ = true;
  }
  void unlock() {
    is_taken_ = false;
    mutex_.unlock();
    --urgent_;
  }

  void lock_shared() {
    for (int turns = 0; urgent_ != 0 && (turns < kMostTurns || !is_taken_); ++turns) {
      std::this_thread::yield();
    }
    mutex_.lock_shared();
  }
  void unlock_shared() { mutex_.unlock_shared(); }

 private:
  static constexpr std::chrono::microseconds kLongestSpin{20};
  static constexpr int kMostTurns = 8;

  std::atomic<int> urgent_ = 0;
  std::atomic<bool> is_taken_ = false;  // By the exclusive side.
  std::shared_mutex mutex_;
};

}  // namespace verbena::memory
