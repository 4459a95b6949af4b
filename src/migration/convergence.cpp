#include "migration/convergence.hpp"

#include <algorithm>
#include <utility>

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
constexpr Seconds kInstant = std::chrono::nanoseconds(1);

}  // namespace

Convergence::Convergence(const SendOptions& options)
    : max_downtime_(options.max_downtime),
      timeout_(options.timeout),
      max_bandwidth_(static_cast<double>(options.max_bandwidth)) {}

void Convergence::start(Remedies remedies) {
  remedies_ = remedies;
  is_first_round_ = true;
  deadline_ = Time::max();
}

Convergence::Verdict Convergence::handle_round(const Measures& round, Time now) {
  const auto moved = static_cast<double>(round.moved);
  const auto remaining = static_cast<double>(round.remaining);
  if (round.moved != 0) bandwidth_ = moved / std::max(round.moving, kInstant).count();
  if (max_bandwidth_ != 0) bandwidth_ = std::min(bandwidth_, max_bandwidth_);
  dirty_rate_ = remaining / std::max(round.moving + round.scanning, kInstant).count();
  if (round.remaining == 0) return Verdict::kPause;

  if (std::exchange(is_first_round_, false)) {
    least_remaining_ = moved;
    last_gain_ = now;
  }
  const bool is_gaining = remaining <= kGain * least_remaining_;
  if (is_gaining) {
    least_remaining_ = remaining;
    last_gain_ = now;
  }
  deadline_ = is_gaining || remedies_.postcopy ? Time::max() : last_gain_ + timeout_;

  const Seconds transfer(remaining / std::max(bandwidth_, 1.0));
  expected_pause_ = round.scanning + transfer;
  if (expected_pause_ > max_downtime_) {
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
  // The limit is not a target: while each round halves the rest, another halves the pause.
  const bool can_shorten = is_gaining && remaining <= moved / 2 && transfer > kNegligible;
  return can_shorten ? Verdict::kAnotherRound : Verdict::kPause;
}

}  // namespace verbena::migration
