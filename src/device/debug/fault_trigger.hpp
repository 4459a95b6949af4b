#pragma once

#include <random>

#include "device/debug/fault_spec.hpp"
#include "device/os/reactor.hpp"

namespace verbena::device::faults {

// Decides when one fault is due in one sequence of operations: a queue pair's, or a process's
// registrations or connections. It does no I/O, and its choices follow from its seed.
class Trigger {
 public:
  Trigger(const Fault& fault, std::seed_seq&& seed) : fault_(&fault), random_(seed) {}

  [[nodiscard]] const Fault& fault() const { return *fault_; }
  [[nodiscard]] std::uint64_t count() const { return count_; }

  // Times count from here.
  void start(Clock::time_point now) {
    start_ = now;
    has_rung_ = false;
  }

  // Counts an operation that the fault concerns, and says whether it is due there.
  bool take(std::uint64_t bytes, Clock::time_point now) {
    const Fault& fault = *fault_;
    ++count_;
    bytes_ += bytes;
    // Drawn in any case, so that the clock cannot shift the later draws.
    const bool is_drawn = draw() < fault.probability.value_or(1);
    const Clock::time_point earliest = start_ + fault.after_time.value_or(Fault::Time());
    if (fault.goes_by_the_clock() || count_ < fault.nth || now < earliest ||
        (fault.after_bytes && bytes_ <= *fault.after_bytes)) {
      return false;
    }
    const bool is_first = !began_;
    if (is_first) began_ = fault.after_time && fault.nth == 0 ? earliest : now;
    const bool is_stretch = !fault.is_episode() && fault.length;
    if (is_stretch && now >= *began_ + *fault.length) return false;
    if (fault.probability || fault.every != 0) {
      return is_drawn && (fault.every == 0 || count_ % fault.every == 0);
    }
    return is_first || is_stretch || (!fault.is_episode() && fault.nth == 0);
  }

  // When a fault that goes by the clock is due.
  [[nodiscard]] Clock::time_point alarm() const {
    return fault_->goes_by_the_clock() && !has_rung_ ? start_ + *fault_->after_time : kNever;
  }
  bool rings(Clock::time_point now) { return now >= alarm() && (has_rung_ = true); }

  // From 0 up to 1. The engine is specified to the bit, which the library's distributions are not.
  double draw() {
    return static_cast<double>(random_() - 1) / static_cast<double>(std::minstd_rand::max());
  }

 private:
  const Fault* fault_;
  std::minstd_rand random_;
  Clock::time_point start_;
  std::optional<Clock::time_point> began_;
  std::uint64_t count_ = 0;
  std::uint64_t bytes_ = 0;
  bool has_rung_ = true;
};

// Each fault and each sequence draws numbers of its own.
inline Trigger make_trigger(const std::vector<Fault>& faults, std::size_t index, std::uint64_t seed,
                            std::uint64_t sequence) {
  return {faults[index], {seed & UINT32_MAX, seed >> 32, std::uint64_t{index}, sequence}};
}

inline Clock::time_point end_of(const Fault& episode, Clock::time_point now) {
  return episode.length ? now + *episode.length : kNever;
}

}  // namespace verbena::device::faults
