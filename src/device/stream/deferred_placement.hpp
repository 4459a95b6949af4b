#pragma once

#include <deque>
#include <mutex>
#include <vector>

#include "device/verbs/completion_queue.hpp"
#include "device/verbs/receive_queue.hpp"

namespace verbena::device {

// Part of the RNR grace. A SEND can also be early by finding a receive whose buffer the program is
// still reading, as on QEMU's return path. So a short one's bytes wait here until its completion is
// polled, which is when verbs promises them.
class DeferredPlacement final : public PollObserver {
 public:
  void keep(SgeList sges, const Access& access, Bytes payload) {
    const std::scoped_lock lock(mutex_);
    kept_.push_back({{sges.begin(), sges.end()}, access, {payload.begin(), payload.end()}});
  }

  void on_polled(std::uint32_t /*places_freed*/) override {
    const std::scoped_lock lock(mutex_);
    const Kept& oldest = kept_.front();
    if (KeyRefs refs; refs.add(oldest.sges, oldest.access, 0, oldest.payload.size())) {
      scatter(oldest.payload, refs.pieces());
    }
    kept_.pop_front();
  }

  // No completion queue may still hold one of their completions.
  void clear() {
    const std::scoped_lock lock(mutex_);
    kept_.clear();
  }

 private:
  struct Kept {
    std::vector<ibv_sge> sges;
    Access access;
    std::vector<std::byte> payload;
  };

  std::mutex mutex_;  // Guards the rest, and comes after a completion queue's.
  std::deque<Kept> kept_;
};

}  // namespace verbena::device
