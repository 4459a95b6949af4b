#pragma once

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <utility>

#include "base/clock.hpp"

namespace verbena {

// The bandwidth and delay of a path, as shown by transfers that are begun and later acknowledged.
// It does no I/O and reads no clock.
class PathEstimate {
 public:
  struct Ticket {
    Time begun;
    std::uint64_t delivered = 0;  // By then.
    Time delivered_at;
  };

  [[nodiscard]] Ticket begin(Time now) const {
    return {now, delivered_, delivered_ == 0 ? now : delivered_at_};
  }

  void end(const Ticket& ticket, std::uint64_t bytes, Time now) {
    if (bytes == 0 || now <= ticket.begun) return;
    delivered_ += bytes;
    const Seconds took = now - ticket.begun;
    delay_ = window_ == 0 ? took : std::min(delay_, took);
    if (now > period_ends_) {
      earlier_rate_ = std::exchange(rate_, 0);
      period_ends_ = now + kPeriod;
    }
    // From the delivery before it, since the next one may have been nearly over when it began.
    delivered_at_ = now;
    const Seconds interval =
        now - std::max(ticket.delivered_at, ticket.begun - (now - ticket.begun));
    rate_ = std::max(rate_, static_cast<double>(delivered_ - ticket.delivered) / interval.count());
    window_ = std::max(window_, static_cast<std::uint64_t>(kGain * rate() * delay_.count()) + 1);
  }

  // The best of late, in bytes a second. Zero until something has arrived.
  [[nodiscard]] double rate() const { return std::max(rate_, earlier_rate_); }
  // The same under a bandwidth limit, where zero is none. Within a host, nothing else limits it.
  [[nodiscard]] double rate_within(std::uint64_t limit, bool is_local) const {
    const double most = limit == 0 ? HUGE_VAL : static_cast<double>(limit);
    return is_local ? most : std::min(most, rate());
  }
  // How much to keep in flight. While that is what limits the rate, it triples in each round trip.
  [[nodiscard]] std::uint64_t window() const { return window_; }
  // Whether a round trip costs more than copying a megabyte.
  [[nodiscard]] bool is_long() const { return delay_ > kLongDelay; }

 private:
  using Seconds = std::chrono::duration<double>;
  static constexpr double kGain = 3;
  static constexpr auto kPeriod = std::chrono::milliseconds(100);
  static constexpr auto kLongDelay = std::chrono::milliseconds(1);

  std::uint64_t delivered_ = 0;
  Time delivered_at_;
  Seconds delay_{};  // The least that was seen.
  double rate_ = 0;
  double earlier_rate_ = 0;
  Time period_ends_;
  std::uint64_t window_ = 0;
};

}  // namespace verbena
