#include "migration/protocol/bounds.hpp"

#include "base/try.hpp"

namespace verbena::migration {

Result<> check_within(std::span<const memory::Region> regions, std::uint32_t region,
                      memory::PageRun pages) {
  if (region < regions.size() && pages.end() <= regions[region].grid.all().end()) return {};
  return violation("pages outside the regions");
}

Result<> check_offered(std::span<const memory::Region> regions, const Extent& extent,
                       bool is_encrypted) {
  VERBENA_TRY(check_within(regions, extent.region, extent.pages));
  if (extent.seal.has_value() != (is_encrypted && extent.kind == Extent::Kind::kData)) {
    return violation(extent.seal ? "a seal where none belongs" : "pages without a seal");
  }
  if (extent.seal && extent.pages.count > 1 &&
      regions[extent.region].grid.bytes_of(extent.pages).size > kMaxSealed) {
    return violation("too many pages under one seal");
  }
  return {};
}

}  // namespace verbena::migration
