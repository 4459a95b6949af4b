#pragma once

#include <chrono>
#include <cstdint>

#include "verbena/options.hpp"

namespace verbena::migration {

using Seconds = std::chrono::duration<double>;

// Decides, after each round, whether to pause the workload. It does no I/O and reads no clock.
//
// A pause has a transfer, which rounds can shorten, and fixed costs, which they cannot: the round
// trips, the scan for dirty pages, and verification.
class Convergence {
 public:
  using Time = std::chrono::steady_clock::time_point;
  enum class Verdict { kAnotherRound, kThrottle, kPause, kSwitch, kGiveUp };
  // What may be done about a round that does not gain, in this order.
  struct Remedies {
    bool throttle = false;
    bool postcopy = false;
  };
  struct Measures {
    std::uint64_t moved = 0;      // Bytes, in the round that has ended.
    std::uint64_t remaining = 0;  // Bytes dirtied meanwhile.
    Seconds moving{};
    Seconds scanning{};
    Seconds verifying{};      // As expected in the pause.
    std::uint64_t saved = 0;  // What compression took off the bytes that were moved.
  };
  struct Pause {
    Seconds round_trips{};
    Seconds scanning{};
    Seconds verifying{};
    Seconds transfer{};
    [[nodiscard]] Seconds fixed() const { return round_trips + scanning + verifying; }
    [[nodiscard]] Seconds total() const { return fixed() + transfer; }
  };

  explicit Convergence(const SendOptions& options);

  // Before the first round on each link. A rest that can be pushed takes a round trip less.
  void start(Remedies remedies, std::uint64_t room_to_push = 0);
  // Raising a limit starts the time-out anew, so that the new limit gets its chance.
  void set_limits(Seconds max_downtime, std::uint64_t max_bandwidth, Time now);
  [[nodiscard]] Seconds max_downtime() const { return max_downtime_; }
  // Whether the next round should send one page alone, and how long that took to be acknowledged.
  [[nodiscard]] bool wants_latency() const;
  void handle_latency(Seconds latency);
  [[nodiscard]] Verdict handle_round(const Measures& round, Time now);
  // When to give up in the middle of the next round. Never, while rounds are gaining.
  [[nodiscard]] Time deadline() const { return deadline_; }
  // The share of its speed at which the workload should run.
  [[nodiscard]] double share() const { return share_; }

  // Both in bytes a second, over the last round.
  [[nodiscard]] double bandwidth() const { return bandwidth_; }
  [[nodiscard]] double dirty_rate() const { return dirty_rate_; }
  [[nodiscard]] const Pause& expected_pause() const { return pause_; }

 private:
  void estimate(const Measures& round);
  [[nodiscard]] bool is_at_floor(double remaining) const;

  Seconds max_downtime_;
  std::chrono::milliseconds timeout_;
  double max_bandwidth_;

  Remedies remedies_;
  std::uint64_t room_to_push_ = 0;
  double share_ = 1;
  int rounds_ = 0;  // On this link.
  double first_moved_ = 0;
  int latency_samples_ = 0;
  Seconds latency_{};  // The least that was seen.
  double least_remaining_ = 0;
  Time last_gain_;
  Time deadline_ = Time::max();
  double bandwidth_ = 0;
  double compression_ = 1;  // The limit counts compressed bytes, and so allows this many more.
  double dirty_rate_ = 0;
  Pause pause_;
};

}  // namespace verbena::migration
