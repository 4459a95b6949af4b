#pragma once

#include <bit>
#include <chrono>
#include <cstdint>
#include <map>

#include "verbena/report.hpp"

namespace verbena::memory {

// A histogram with eight buckets to each doubling, so a percentile is at most an eighth too high.
class FaultTimes {
 public:
  void add(std::chrono::nanoseconds time) {
    const auto count = static_cast<std::uint64_t>(time.count());
    const std::uint64_t step = std::bit_floor(count | 1024) / 8;
    ++buckets_[std::chrono::nanoseconds((count / step + 1) * step)];
    blocked_ += time;
  }

  [[nodiscard]] Faults summary() const {
    Faults faults{.blocked = blocked_};
    for (const auto& [limit, count] : buckets_) faults.histogram.push_back({limit, count});
    return faults;
  }

 private:
  std::map<std::chrono::nanoseconds, std::uint64_t> buckets_;
  std::chrono::nanoseconds blocked_{};
};

}  // namespace verbena::memory
