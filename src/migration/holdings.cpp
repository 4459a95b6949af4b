#include "migration/holdings.hpp"

#include "base/try.hpp"
#include "memory/holes.hpp"
#include "migration/bounds.hpp"

namespace verbena::migration {

using memory::PageRun;

Holdings::Holdings(std::vector<memory::Region> regions, std::span<const DestinationRegion> places)
    : regions_(std::move(regions)) {
  const memory::HoleFinder holes;
  for (std::size_t i = 0; i < regions_.size(); ++i) {
    const PageRun all = regions_[i].grid.all();
    Pages& pages =
        pages_.emplace_back(Pages{memory::PageSet(all.count), memory::PageSet(all.count)});
    if (!places[i].zeroed) {
      holes.find_data(regions_[i], all, [&](PageRun run) { pages.maybe_data.add(run); });
    }
    // Filling fresh memory is several times as fast in them.
    regions_[i].prefer_huge_pages(true);
  }
}

bool Holdings::is_whole() const {
  for (std::size_t i = 0; i < regions_.size(); ++i) {
    if (!pages_[i].offered.contains(regions_[i].grid.all())) return false;
  }
  return true;
}

Result<> Holdings::forget(const Stale& stale) {
  for (const Place& place : stale.places) {
    VERBENA_TRY(check_within(regions_, place.region, place.pages));
    const memory::Region& region = regions_[place.region];
    if (place.pages != place.pages.widened(region.granule_pages())) {
      return violation("part of a huge page");
    }
    pages_[place.region].offered.remove(place.pages);
    if (is_dropping_) VERBENA_TRY(region.drop(place.pages));
  }
  return {};
}

Result<> Holdings::drop_missing() {
  is_dropping_ = true;
  Result<> outcome;
  for (std::size_t i = 0; i < regions_.size(); ++i) {
    // Until they are watched, the kernel might fill the gaps with zeros to make a huge page.
    regions_[i].prefer_huge_pages(false);
    pages_[i].offered.for_each_gap(regions_[i].grid.all(), [&](PageRun gap) {
      gap = gap.widened(regions_[i].granule_pages());
      pages_[i].offered.remove(gap);
      if (outcome) outcome = regions_[i].drop(gap);
    });
  }
  return outcome;
}

Result<std::unique_ptr<memory::Placer>> Holdings::watch() {
  is_dropping_ = false;
  std::vector<memory::PageSet> settled(pages_.size());
  std::ranges::transform(pages_, settled.begin(), &Pages::offered);
  auto placer = VERBENA_TRY(memory::Placer::watch(regions_, std::move(settled)));
  for (const memory::Region& region : regions_) region.prefer_huge_pages(true);
  return placer;
}

}  // namespace verbena::migration
