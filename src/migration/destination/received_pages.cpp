#include "migration/destination/received_pages.hpp"

#include "base/try.hpp"
#include "memory/holes.hpp"
#include "migration/protocol/bounds.hpp"

namespace verbena::migration {

using memory::PageRun;

ReceivedPages::ReceivedPages(std::vector<memory::Region> regions,
                             std::span<const DestinationRegion> places)
    : regions_(std::move(regions)) {
  const memory::HoleFinder holes;
  for (std::size_t i = 0; i < regions_.size(); ++i) {
    const PageRun all = regions_[i].grid.all();
    Pages& pages =
        pages_.emplace_back(Pages{memory::PageSet(all.count), memory::PageSet(all.count)});
    if (!places[i].zeroed) {
      holes.find_data(regions_[i], all, [&](PageRun run) { pages.maybe_data.add(run); });
    }
  }
}

bool ReceivedPages::is_whole() const {
  for (std::size_t i = 0; i < regions_.size(); ++i) {
    if (!pages_[i].offered.contains(regions_[i].grid.all())) return false;
  }
  return true;
}

Expected<> ReceivedPages::forget(const Stale& stale) {
  for (const PageRange& range : stale.ranges) {
    VERBENA_TRY(check_within(regions_, range.region, range.pages));
    const memory::Region& region = regions_[range.region];
    if (range.pages != range.pages.widened(region.granule_pages())) {
      return violation("part of a huge page");
    }
    pages_[range.region].offered.remove(range.pages);
    if (is_dropping_) VERBENA_TRY(region.drop(range.pages));
  }
  return {};
}

Expected<> ReceivedPages::drop_missing() {
  is_dropping_ = true;
  // Until they are watched, the kernel might fill the gaps with zeros to make a huge page.
  huge_pages_.forbid();
  Expected<> outcome;
  for (std::size_t i = 0; i < regions_.size(); ++i) {
    pages_[i].offered.for_each_gap(regions_[i].grid.all(), [&](PageRun gap) {
      gap = gap.widened(regions_[i].granule_pages());
      pages_[i].offered.remove(gap);
      if (outcome) outcome = regions_[i].drop(gap);
    });
  }
  return outcome;
}

Expected<> ReceivedPages::watch(memory::Placer& placer) {
  is_dropping_ = false;
  std::vector<memory::PageSet> settled(pages_.size());
  std::ranges::transform(pages_, settled.begin(), &Pages::offered);
  VERBENA_TRY(placer.watch(std::move(settled)));
  huge_pages_.finish();
  return {};
}

}  // namespace verbena::migration
