#pragma once

#include <functional>
#include <mutex>

#include "base/clock.hpp"
#include "stats/rate_limiter.hpp"
#include "verbena/report.hpp"

namespace verbena::tunnel {

// The bytes of all the streams at one end, in both directions: it holds them to a rate, and shows
// their progress. Any thread may use it.
class Traffic {
 public:
  // A rate of zero is no limit. The hook is called under a lock, up to ten times a second.
  Traffic(std::uint64_t bytes_per_second, std::function<void(const Progress&)> on_progress);

  // The most to move in one step.
  [[nodiscard]] std::size_t longest_step() const { return longest_step_; }
  [[nodiscard]] std::uint64_t limit() const { return limit_; }
  // Counts bytes that have moved, and returns when that direction of that stream may go on.
  Time add(std::size_t bytes, std::size_t on_the_link);
  // Progress counts from now.
  void restart();

 private:
  const std::uint64_t limit_;
  const std::size_t longest_step_;
  const std::function<void(const Progress&)> on_progress_;

  std::mutex mutex_;  // Guards the rest.
  RateLimiter limiter_;
  Time began_ = Clock::now();
  std::uint64_t bytes_ = 0;
  Progress shown_;
};

}  // namespace verbena::tunnel
