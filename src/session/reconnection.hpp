#pragma once

#include <algorithm>
#include <chrono>

#include "base/clock.hpp"

namespace verbena::session {

// When to try again after a break, and when to give up. It does no I/O and reads no clock.
class Reconnection {
 public:
  struct Break {
    Time last_heard;
    // The peer is on this host and was heard to the last moment: no link fails like that.
    bool is_likely_death = false;
  };
  // How long a cancel lets an outcome that is about to arrive still do so.
  static constexpr std::chrono::seconds kCancelGrace{1};
  // After a shortage at this end, before connecting again.
  static constexpr std::chrono::milliseconds kRestAfterShortage{250};

  explicit Reconnection(std::chrono::milliseconds timeout) : timeout_(timeout) {}

  // Connections that came back and moved nothing earn no more time.
  void handle_break(const Break& broken, bool has_advanced, Time now) {
    if (has_advanced || deadline_ == Time::max()) deadline_ = broken.last_heard + timeout_;
    death_deadline_ = broken.is_likely_death ? now + kDeathGrace : Time::max();
    delay_ = kFirstDelay;
  }
  void handle_cancel(Time now) { deadline_ = std::min(deadline_, now + kCancelGrace); }
  void handle_extension(Time now) {
    deadline_ = now + timeout_;
    handle_doubt_of_death();
  }
  // The peer has not refused a try as a dead process does, or this end could not have heard it.
  void handle_doubt_of_death() { death_deadline_ = Time::max(); }
  // When to try next.
  [[nodiscard]] Time handle_failed_try(Time now) {
    delay_ = std::min(2 * delay_, kLongestDelay);
    return std::min(deadline(), now + delay_ / 2);
  }

  [[nodiscard]] Time deadline() const { return std::min(deadline_, death_deadline_); }
  // A try that gets no answer is begun anew, rather than left to the network's own back-off.
  [[nodiscard]] Time end_of_try(Time now) const { return std::min(deadline(), now + kLongestTry); }

 private:
  static constexpr std::chrono::milliseconds kFirstDelay{10};
  static constexpr std::chrono::milliseconds kLongestDelay{1000};
  static constexpr std::chrono::seconds kLongestTry{3};
  static constexpr std::chrono::seconds kDeathGrace{2};

  std::chrono::milliseconds timeout_;
  Time deadline_ = Time::max();
  Time death_deadline_ = Time::max();
  std::chrono::milliseconds delay_ = kFirstDelay;
};

}  // namespace verbena::session
