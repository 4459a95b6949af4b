#pragma once

#include <span>

#include "memory/region.hpp"
#include "migration/protocol/messages.hpp"

namespace verbena::migration {

// Fails unless the peer's pages lie within the regions.
Expected<> check_within(std::span<const memory::Region> regions, std::uint32_t region,
                        memory::PageRun pages);

}  // namespace verbena::migration
