#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>

#include "compression/zstd.hpp"

namespace verbena::compression {

// Decides whether the next piece of data is worth compressing. It does no I/O and reads no clock.
class Policy {
 public:
  using Seconds = std::chrono::duration<double>;

  explicit Policy(std::size_t threads) : threads_(static_cast<double>(threads)) {}

  // `link_rate` is in bytes a second, and zero if it is not known yet.
  [[nodiscard]] bool outruns(double link_rate) const { return link_rate < threads_ * speed_; }
  // Shorter output helps only while the threads make enough of it to fill the link.
  [[nodiscard]] Effort effort_for(double link_rate) const {
    return link_rate < kShareOfTime * threads_ * speed_ * share_ ? Effort::kThorough
                                                                 : Effort::kHasty;
  }

  // For each piece on such a link. After data that did not shrink, more and more are let pass.
  bool takes_next() {
    if (to_skip_ == 0) return true;
    --to_skip_;
    return false;
  }

  // `took` is CPU time, so that a busy moment cannot turn compression off for good.
  void on_tried(std::uint64_t plain, std::uint64_t compressed, Seconds took) {
    if (compressed >= plain - plain / kLeastSavedShare) {
      to_skip_ = last_skipped_ = std::min(2 * last_skipped_ + 1, kMostSkipped);
      return;
    }
    to_skip_ = last_skipped_ = 0;
    const double speed = static_cast<double>(plain) / std::max(took.count(), 1e-9);
    speed_ += (std::min(speed, 2 * speed_) - speed_) / 8;
    share_ += (static_cast<double>(compressed) / static_cast<double>(plain) - share_) / 8;
  }

 private:
  // The threads must also read and encrypt the data, and share the cores with the workload.
  static constexpr double kShareOfTime = 0.8;
  static constexpr std::uint64_t kLeastSavedShare = 32;
  static constexpr unsigned kMostSkipped = 7;

  const double threads_;
  double speed_ = 300e6;  // Of one thread, on data that shrinks.
  double share_ = 0.5;    // What is left of such data.
  unsigned to_skip_ = 0;
  unsigned last_skipped_ = 0;
};

}  // namespace verbena::compression
