#pragma once

// RoCE was made for networks that pause a sender. A UDP socket just drops what it has no room for,
// so the sender must hold itself back.

#include <algorithm>
#include <chrono>
#include <cstdint>

namespace verbena::device::roce {

using Time = std::chrono::steady_clock::time_point;
using Duration = std::chrono::steady_clock::duration;

// How many packets may be unacknowledged. As TCP's does, it doubles in each round trip until it has
// met congestion, and then grows by one.
class CongestionWindow {
 public:
  static constexpr std::uint32_t kSmallest = 2;

  [[nodiscard]] std::uint32_t size() const { return size_; }
  void limit_to(std::uint32_t most) { size_ = std::min(size_, std::max(most, kSmallest)); }

  void grow(std::uint32_t acknowledged) {
    if (size_ < threshold_) {
      size_ += acknowledged;
      return;
    }
    credit_ += acknowledged;
    if (credit_ >= size_) {
      credit_ = 0;
      ++size_;
    }
  }
  void halve() { threshold_ = size_ = std::max(size_ / 2, kSmallest); }
  // After silence, nothing is known of the path.
  void restart() {
    halve();
    size_ = kSmallest;
  }

 private:
  std::uint32_t size_ = 16;
  std::uint32_t threshold_ = UINT32_MAX;
  std::uint32_t credit_ = 0;
};

// For packets that nobody acknowledges: those of UC, and the responses to a long READ.
class Pacer {
 public:
  // False if so many must wait, until `next`.
  bool take(std::uint32_t packets, Time now) {
    if (now < next_) return false;
    next_ = std::max(next_, now - kBurst) + packets * gap_;
    gap_ = std::max(gap_ - packets * gap_ / 1024, kShortestGap);
    return true;
  }
  [[nodiscard]] Time next() const { return next_; }
  void halve() { gap_ = std::min(2 * gap_, kLongestGap); }

 private:
  static constexpr Duration kShortestGap = std::chrono::microseconds(2);
  static constexpr Duration kLongestGap = std::chrono::microseconds(250);
  static constexpr Duration kBurst = std::chrono::microseconds(100);  // About a timer's lateness.

  Duration gap_ = kShortestGap;
  Time next_;
};

}  // namespace verbena::device::roce
