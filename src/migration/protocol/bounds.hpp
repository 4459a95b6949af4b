#pragma once

#include <span>

#include "memory/region.hpp"
#include "migration/protocol/messages.hpp"

namespace verbena::migration {

// Fails unless the peer's pages lie within the regions.
Result<> check_within(std::span<const memory::Region> regions, std::uint32_t region,
                      memory::PageRun pages);
// The same for an offered extent, which must also be sealed exactly if pages are encrypted.
Result<> check_offered(std::span<const memory::Region> regions, const Extent& extent,
                       bool is_encrypted);

}  // namespace verbena::migration
