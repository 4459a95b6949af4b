#pragma once

#include <atomic>
#include <thread>

#include "device/os/reactor.hpp"

namespace verbena::device {

// Lives while a link is being set up, and has the process's busy threads make way for that.
//
// Setting up takes a dozen locks and wake-ups. Where threads outnumber cores, each can cost a whole
// round of the scheduler, since a thread whose requests complete as it posts them never sleeps.
class PendingSetup {
 public:
  PendingSetup() {
    auto& all = per_process<All>();
    all.yield_until = Clock::now() + kLongestYielding;
    ++all.count;
  }
  PendingSetup(const PendingSetup&) = delete;
  PendingSetup& operator=(const PendingSetup&) = delete;
  ~PendingSetup() {
    if (!origin_.is_inherited()) --per_process<All>().count;
  }

  // For the program's threads, between requests.
  static void yield_to_any() {
    const auto& all = per_process<All>();
    if (all.count.load(std::memory_order_relaxed) != 0 && Clock::now() < all.yield_until.load()) {
      std::this_thread::yield();
    }
  }

 private:
  // One that takes longer is waiting for its peer, and not for a core.
  static constexpr auto kLongestYielding = std::chrono::seconds(1);

  struct All {
    std::atomic<unsigned> count;
    std::atomic<Clock::time_point> yield_until;
  };

  Origin origin_;
};

}  // namespace verbena::device
