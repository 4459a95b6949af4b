#pragma once

#include <mutex>

#include "base/try.hpp"
#include "memory/postcopy/placer.hpp"
#include "stats/stats.hpp"

namespace verbena::migration {

// Places the pages that postcopy has fetched, and counts them. It outlasts a break, and any
// thread may use it.
class PostcopyStats {
 public:
  using Spot = memory::Placer::Spot;
  enum class Turn { kInTurn, kForAFault };

  explicit PostcopyStats(std::unique_ptr<memory::Placer> placer) : placer_(std::move(placer)) {}

  [[nodiscard]] memory::Placer& placer() const { return *placer_; }

  // Counted first, so that the count is whole by the time that the last page is in place.
  Expected<> place(const Spot& spot, std::span<std::byte> bytes, Turn turn,
                   memory::Placer::Handing handing = memory::Placer::Handing::kCopy) {
    count({.normal = spot.pages.count}, turn);
    return placer_->place(spot, bytes, handing);
  }

  Expected<> place_zeros(const Spot& spot, Turn turn) {
    for (memory::PageRun run = placer_->first_missing(spot); !run.empty();
         run = placer_->first_missing(
             {spot.area, memory::PageRun::between(run.end(), spot.pages.end())})) {
      count({.zero = run.count}, turn);
      VERBENA_TRY(placer_->place_zeros({spot.area, run}));
    }
    return {};
  }

  // What has arrived since the last call.
  Tally take_tally() {
    const std::scoped_lock lock(mutex_);
    return std::exchange(tally_, {});
  }

 private:
  void count(const PageCounts& pages, Turn turn) {
    const std::scoped_lock lock(mutex_);
    tally_.pages.normal += pages.normal;
    tally_.pages.zero += pages.zero;
    if (turn == Turn::kForAFault) tally_.pages.requested += pages.normal + pages.zero;
    tally_.payload += pages.normal * memory::page_size();
    tally_.covered += (pages.normal + pages.zero) * memory::page_size();
  }

  const std::unique_ptr<memory::Placer> placer_;
  std::mutex mutex_;
  Tally tally_;  // Guarded by `mutex_`.
};

}  // namespace verbena::migration
