#include "migration/protocol/bounds.hpp"

namespace verbena::migration {

Expected<> check_within(std::span<const memory::Region> regions, std::uint32_t region,
                        memory::PageRun pages) {
  if (region < regions.size() && pages.end() <= regions[region].grid.all().end()) return {};
  return violation("pages outside the regions");
}

}  // namespace verbena::migration
