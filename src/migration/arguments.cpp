#include "migration/arguments.hpp"

#include <algorithm>
#include <limits>
#include <set>

#include <fmt/format.h>

#include "base/text.hpp"
#include "base/try.hpp"
#include "memory/file.hpp"
#include "memory/postcopy/placer.hpp"

namespace verbena::migration {
namespace {

using memory::Region;

std::string label_for(std::string_view name) {
  return fmt::format("region \"{}\"", printable(name));
}

tl::unexpected<Error> invalid(std::string message) {
  return fail(ErrorCode::kInvalidArgument, std::move(message));
}

// Fills in the mapping, and refuses memory that the engine may not access.
Expected<> inspect(Region& region, memory::AddressSpace& space, bool will_write) {
  if (region.grid.size == 0) return {};
  if (region.file.offset > std::numeric_limits<std::int64_t>::max() - region.grid.size) {
    return invalid(region.label + " lies beyond the largest file offset");
  }
  if (region.is_file()) {
    if (region.file.fd < 0) return invalid(region.label + " has neither memory nor a file");
    return {};
  }
  region.mapping = VERBENA_TRY(region.named(space.describe(region.memory)));
  if (!region.mapping.readable) return invalid(region.label + " is not readable");
  if (will_write && !region.mapping.writable) return invalid(region.label + " is not writable");
  return {};
}

Expected<> check_apart(std::span<const Region> regions) {
  std::vector<const Region*> sorted;
  for (const Region& region : regions) {
    if (!region.is_file()) sorted.push_back(&region);
  }
  std::ranges::sort(sorted, {}, [](const Region* region) { return region->memory.data(); });
  const auto clash = std::ranges::adjacent_find(sorted, [](const Region* low, const Region* high) {
    return low->memory.data() + low->memory.size() > high->memory.data();
  });
  if (clash == sorted.end()) return {};
  return invalid(fmt::format("{} overlaps {}", clash[0]->label, clash[1]->label));
}

std::uint64_t size_of(const auto& region) {
  return region.memory.empty() ? region.file.size : region.memory.size();
}

}  // namespace

Expected<std::vector<Region>> source_regions(std::span<const SourceRegion> given) {
  if (given.size() > kMaxRegions) {
    return invalid(
        fmt::format("{} regions are more than the {} allowed", given.size(), kMaxRegions));
  }
  auto space = VERBENA_TRY(memory::AddressSpace::read());
  std::set<std::string_view> names;
  std::vector<Region> regions;
  std::uint64_t room = kMaxTotalSize;
  for (const SourceRegion& source : given) {
    if (source.name.size() > kMaxNameSize) {
      return invalid(fmt::format("a region's name is longer than {} bytes", kMaxNameSize));
    }
    const std::uint64_t start = source.memory.empty()
                                    ? source.file.offset
                                    : reinterpret_cast<std::uintptr_t>(source.memory.data());
    Region region{.label = label_for(source.name),
                  .memory = source.memory,
                  .file = source.file,
                  .grid = {memory::page_size(), start % memory::page_size(), size_of(source)}};
    if (!names.insert(source.name).second) return invalid(region.label + " is named twice");
    if (region.grid.size > room) {
      return fail(ErrorCode::kUnsupported,
                  fmt::format("a migration moves at most {}", size_text(kMaxTotalSize)));
    }
    room -= region.grid.size;
    VERBENA_TRY(inspect(region, space, false));
    regions.push_back(std::move(region));
  }
  VERBENA_TRY(check_apart(regions));
  return regions;
}

Expected<std::vector<Region>> destination_regions(std::span<const DestinationRegion> given,
                                                  std::span<const RegionEntry> wanted,
                                                  std::uint32_t page_size) {
  if (given.size() != wanted.size()) {
    return fail(ErrorCode::kRefused,
                fmt::format("the regions do not match: the sender has {}, and the receiver {}",
                            wanted.size(), given.size()));
  }
  auto space = VERBENA_TRY(memory::AddressSpace::read());
  const auto has_room_for_huge_page = [](const DestinationRegion& region) {
    return region.memory.size() >= memory::kHugePage;
  };
  if (std::ranges::any_of(given, has_room_for_huge_page)) VERBENA_TRY(space.read_details());
  std::vector<Region> regions;
  for (std::size_t i = 0; i < given.size(); ++i) {
    Region region{.label = label_for(wanted[i].name),
                  .memory = given[i].memory,
                  .file = given[i].memory.empty() ? given[i].file : FileRange{},
                  .grid = {page_size, wanted[i].skew, wanted[i].size}};
    if (size_of(given[i]) != wanted[i].size) {
      return fail(ErrorCode::kRefused,
                  fmt::format("{} does not match: it has {} bytes at the sender, and {} at the "
                              "receiver",
                              region.label, wanted[i].size, size_of(given[i])));
    }
    VERBENA_TRY(inspect(region, space, true));
    regions.push_back(std::move(region));
  }
  VERBENA_TRY(check_apart(regions));
  for (const Region& region : regions) {
    if (!region.is_file() || region.grid.size == 0) continue;
    VERBENA_TRY(region.named(memory::file::extend(region.file)));
  }
  return regions;
}

Expected<> check_pin_all(const session::ConnectionGroup& connections,
                         std::span<const Region> regions) {
  if (connections.data_key())
    return {};  // Sealed pages pass through staging, and none is registered.
  std::uint64_t size = 0;
  for (const Region& region : regions) size += region.memory.size();
  return connections.domain()->check_pin_all(size);
}

Expected<> check_postcopy_source(std::span<const Region> regions) {
  for (const Region& region : regions) VERBENA_TRY(region.check_whole_pages());
  return {};
}

Expected<> check_postcopy_destination(std::span<const Region> regions,
                                      std::span<const RegionEntry> at_source,
                                      const Destination& destination, Mode mode) {
  if (mode == Mode::kPrecopy) {
    return fail(ErrorCode::kRefused, "the receiver's mode is precopy; set it to auto");
  }
  for (std::size_t i = 0; i < regions.size(); ++i) {
    const std::uint64_t there = regions[i].grid.page_size * at_source[i].granule_pages;
    const std::uint64_t here = memory::page_size() * regions[i].granule_pages();
    if (regions[i].grid.page_size != memory::page_size() || there != here) {
      return fail(ErrorCode::kUnsupported,
                  fmt::format("{} has pages of {} at the sender and of {} at the receiver; map it "
                              "alike, or use precopy",
                              regions[i].label, size_text(static_cast<double>(there)),
                              size_text(static_cast<double>(here))));
    }
    if (regions[i].grid.size != 0 && regions[i].grid.skew != 0)
      return violation("an unaligned region");
  }
  return memory::Placer::check(regions, destination.touches_only_in_user_mode);
}

}  // namespace verbena::migration
