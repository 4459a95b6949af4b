#pragma once

#include <span>
#include <vector>

#include "memory/huge_pages.hpp"
#include "memory/postcopy/placer.hpp"
#include "memory/region.hpp"
#include "migration/protocol/messages.hpp"
#include "verbena/destination.hpp"

namespace verbena::migration {

// The destination's regions, and what precopy has put there. It outlasts a break.
class ReceivedPages {
 public:
  struct Pages {
    memory::PageSet offered;     // And not declared stale since.
    memory::PageSet maybe_data;  // The rest are known to read as zeros.
  };

  // `places` runs parallel to `regions`.
  ReceivedPages(std::vector<memory::Region> regions, std::span<const DestinationRegion> places);

  [[nodiscard]] std::span<const memory::Region> regions() const { return regions_; }
  [[nodiscard]] Pages& pages(std::uint32_t region) { return pages_[region]; }
  [[nodiscard]] bool is_whole() const;
  [[nodiscard]] memory::HugePages& huge_pages() { return huge_pages_; }

  // The way to postcopy, with nothing registered: `forget` what is stale, `drop_missing`, `forget`
  // what turns stale later, `watch`. After a failed attempt it can be gone again.
  Expected<> forget(const Stale& stale);
  Expected<> drop_missing();
  Expected<> watch(memory::Placer& placer);

 private:
  const std::vector<memory::Region> regions_;
  memory::HugePages huge_pages_{regions_};
  std::vector<Pages> pages_;
  bool is_dropping_ = false;
};

}  // namespace verbena::migration
