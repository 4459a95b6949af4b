#include "migration/protocol/convergence.hpp"

#include <algorithm>

namespace verbena::migration {
namespace {

// A round gains if it leaves no more than this share of the least that any round has left.
constexpr double kGain = 0.9;
// A transfer shorter than this is not worth another round to shorten.
constexpr Seconds kNegligible = std::chrono::microseconds(500);
// With postcopy at hand, a transfer in the pause is worth avoiding if it takes this share of the
// limit, and longer than postcopy's own pause. But a rest this small is never worth postcopy's
// risk: only a busy host makes it look long.
constexpr double kNoticeableShare = 1.0 / 16;
constexpr Seconds kPostcopyPause = std::chrono::milliseconds(1);
constexpr double kSmallRest = 2 << 20;
constexpr double kLeastShare = 1.0 / 1024;
// An offer and its READ take two round trips, and the commit takes a third.
constexpr double kPauseOverLatency = 1.5;
// A busy host makes one measure long, so several are taken before the fixed costs are blamed.
constexpr int kRoundsToBeSure = 3;
// Beside fixed costs that leave no room for it, a transfer of this share of them is let pass.
constexpr double kShareOfFixedCosts = 0.25;
constexpr double kTinyRest = 1 << 20;
constexpr Seconds kInstant = std::chrono::nanoseconds(1);

}  // namespace

Convergence::Convergence(const SendOptions& options)
    : max_downtime_(options.max_downtime),
      timeout_(options.timeout),
      max_bandwidth_(static_cast<double>(options.max_bandwidth)) {}

void Convergence::start(Remedies remedies, std::uint64_t room_to_push) {
  room_to_push_ = room_to_push;
  remedies_ = remedies;
  rounds_ = latency_samples_ = 0;
  latency_ = {};
  deadline_ = Time::max();
}

void Convergence::set_limits(Seconds max_downtime, std::uint64_t max_bandwidth, Time now) {
  const auto bandwidth = static_cast<double>(max_bandwidth);
  const bool has_more_bandwidth =
      max_bandwidth_ != 0 && (bandwidth == 0 || bandwidth > max_bandwidth_);
  if (has_more_bandwidth || max_downtime > max_downtime_) {
    last_gain_ = now;
    deadline_ = std::max(deadline_, now + timeout_);
  }
  max_downtime_ = max_downtime;
  max_bandwidth_ = bandwidth;
}

bool Convergence::wants_latency() const {
  return latency_samples_ == 0 || (latency_samples_ < kRoundsToBeSure && latency_ > kNegligible);
}

void Convergence::handle_latency(Seconds latency) {
  latency_ = latency_samples_++ == 0 ? latency : std::min(latency_, latency);
}

void Convergence::estimate(const Measures& round) {
  if (round.moved != 0) {
    latency_ = std::min(latency_, round.moving);
    // The last offer's latency is in every round, however little it moves.
    const Seconds transfer = std::max(round.moving - latency_, round.moving / 64 + kInstant);
    bandwidth_ = static_cast<double>(round.moved) / transfer.count();
    compression_ = static_cast<double>(round.moved) /
                   static_cast<double>(round.moved - std::min(round.saved, round.moved - 1));
  }
  if (max_bandwidth_ != 0) bandwidth_ = std::min(bandwidth_, compression_ * max_bandwidth_);
  const bool is_pushed = room_to_push_ != 0 && round.remaining <= room_to_push_;
  const auto remaining = static_cast<double>(round.remaining);
  dirty_rate_ = remaining / std::max(round.moving + round.scanning, kInstant).count();
  pause_ = {(is_pushed ? 1 : kPauseOverLatency) * latency_, round.scanning, round.verifying,
            Seconds(remaining / std::max(bandwidth_, 1.0))};
}

// Whether the pause is too long through its fixed costs, and not through the workload's writes.
bool Convergence::is_at_floor(double remaining) const {
  const Seconds fixed = pause_.fixed();
  const bool can_throttle = remedies_.throttle && share_ > kLeastShare;
  const Seconds allowance =
      std::max(fixed >= max_downtime_ && !can_throttle ? max_downtime_ : Seconds(),
               kShareOfFixedCosts * fixed);
  return pause_.total() > max_downtime_ && pause_.transfer <= allowance &&
         remaining <= std::max(first_moved_ / 2, kTinyRest);
}

Convergence::Verdict Convergence::handle_round(const Measures& round, Time now) {
  const auto moved = static_cast<double>(round.moved);
  const auto remaining = static_cast<double>(round.remaining);
  estimate(round);
  if (round.remaining == 0) return Verdict::kPause;

  if (++rounds_ == 1) {
    least_remaining_ = first_moved_ = moved;
    last_gain_ = now;
  }
  const bool is_gaining = remaining <= kGain * least_remaining_;
  if (is_gaining) {
    least_remaining_ = remaining;
    last_gain_ = now;
  }
  deadline_ = is_gaining || remedies_.postcopy ? Time::max() : last_gain_ + timeout_;

  const Seconds transfer = pause_.transfer;
  const bool has_reached_floor = is_at_floor(remaining);
  if (pause_.total() > max_downtime_ && !has_reached_floor) {
    if (!is_gaining && remedies_.throttle && share_ > kLeastShare) {
      share_ /= 2;
      last_gain_ = now;
      deadline_ = Time::max();
      return Verdict::kThrottle;
    }
    if (!is_gaining && remedies_.postcopy) return Verdict::kSwitch;
    return now >= deadline_ ? Verdict::kGiveUp : Verdict::kAnotherRound;
  }
  if (remedies_.postcopy && !remedies_.throttle && remaining > kSmallRest &&
      transfer > std::max(kNoticeableShare * max_downtime_, kPostcopyPause)) {
    return is_gaining ? Verdict::kAnotherRound : Verdict::kSwitch;
  }
  if (has_reached_floor) {
    return is_gaining || rounds_ < kRoundsToBeSure ? Verdict::kAnotherRound : Verdict::kPause;
  }
  // The limit is not a target: while each round halves the rest, another halves the pause.
  const bool can_shorten = is_gaining && remaining <= moved / 2 && transfer > kNegligible;
  return can_shorten ? Verdict::kAnotherRound : Verdict::kPause;
}

}  // namespace verbena::migration
