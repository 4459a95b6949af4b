#pragma once

#include <cstdint>

namespace verbena {

// The most memory that one migration moves, in either protocol.
constexpr std::uint64_t kMaxTotalSize = std::uint64_t{16} << 40;

}  // namespace verbena
