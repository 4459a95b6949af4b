#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <utility>

namespace verbena {

// Holds traffic to a rate.
class RateLimiter {
 public:
  using Time = std::chrono::steady_clock::time_point;
  // Makes up for late wake-ups, but not for idleness.
  static constexpr std::chrono::milliseconds kCatchUp{10};

  // Zero is no limit.
  explicit RateLimiter(std::uint64_t bytes_per_second) : rate_(bytes_per_second) {}

  // When these bytes may leave.
  [[nodiscard]] Time schedule(std::uint64_t bytes, Time now) {
    if (rate_ == 0) return now;
    const std::chrono::duration<double> cost(static_cast<double>(bytes) /
                                             static_cast<double>(rate_));
    const Time start = paid_until_ == Time() ? now : std::max(paid_until_, now - kCatchUp);
    paid_until_ = start + std::chrono::ceil<Time::duration>(cost);
    return paid_until_;
  }

  [[nodiscard]] std::uint64_t rate() const { return rate_; }
  // Returns when the bytes that were scheduled last may now leave. A higher rate brings that
  // forward. A lower one does not put it back: they may be many, having been cut for the old rate.
  [[nodiscard]] Time set_rate(std::uint64_t bytes_per_second, Time now) {
    const std::uint64_t old_rate = std::exchange(rate_, bytes_per_second);
    if (paid_until_ > now && (rate_ == 0 || rate_ > old_rate)) {
      const double share =
          rate_ == 0 ? 0 : static_cast<double>(old_rate) / static_cast<double>(rate_);
      paid_until_ = now + std::chrono::ceil<Time::duration>((paid_until_ - now) * share);
    }
    return paid_until_;
  }

 private:
  std::uint64_t rate_;
  Time paid_until_;
};

}  // namespace verbena
