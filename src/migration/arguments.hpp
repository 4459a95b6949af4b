#pragma once

// Checks what the application hands in, and puts it in the engine's terms.

#include <span>
#include <vector>

#include "memory/region.hpp"
#include "migration/protocol/messages.hpp"
#include "session/connection_group.hpp"
#include "verbena/destination.hpp"

namespace verbena::migration {

Expected<std::vector<memory::Region>> source_regions(std::span<const SourceRegion> given);

// Also lengthens a file that ends before its range does.
Expected<std::vector<memory::Region>> destination_regions(std::span<const DestinationRegion> given,
                                                          std::span<const RegionEntry> wanted,
                                                          std::uint32_t page_size);

// Fails if the locked-memory limit rules out registering all of the regions.
Expected<> check_pin_all(const session::ConnectionGroup& connections,
                         std::span<const memory::Region> regions);

// Both say why this end cannot take part in postcopy, and what would let it.
Expected<> check_postcopy_source(std::span<const memory::Region> regions);
Expected<> check_postcopy_destination(std::span<const memory::Region> regions,
                                      std::span<const RegionEntry> at_source,
                                      const Destination& destination, Mode mode);

}  // namespace verbena::migration
