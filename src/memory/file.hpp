#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>

#include "errors/failure.hpp"
#include "memory/pages.hpp"
#include "verbena/source.hpp"

// Work on a range of a file. Offsets count from the range's start, and the descriptor's own
// position is left as it was. Messages are phrased to follow the name of a region.
namespace verbena::memory::file {

Expected<> read(const FileRange& file, std::uint64_t offset, std::span<std::byte> bytes);
Expected<> write(const FileRange& file, std::uint64_t offset, std::span<const std::byte> bytes);
// Leaves a hole where the file system can make one.
Expected<> clear(const FileRange& file, ByteRange bytes);

// Fails if the file ends before the range does.
Expected<> check_length(const FileRange& file);
// Lengthens it instead, with a hole.
Expected<> extend(const FileRange& file);

// Visits, in order, the parts of `within` that are not known to be holes.
void find_data(const FileRange& file, ByteRange within,
               const std::function<void(ByteRange)>& visit);

}  // namespace verbena::memory::file
