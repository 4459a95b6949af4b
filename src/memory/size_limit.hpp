#pragma once

#include <cstdint>
#include <string>

#include "base/text.hpp"
#include "errors/failure.hpp"

namespace verbena {

// The most memory that one migration moves, in either protocol.
constexpr std::uint64_t kMaxTotalSize = std::uint64_t{16} << 40;

// Holds a sender to `Destination::max_size`.
inline Expected<> check_size(std::uint64_t size, std::uint64_t max_size) {
  if (size <= max_size) return {};
  return fail(ErrorCode::kRefused, "the sender's " + std::to_string(size) +
                                       " bytes are more than the " + size_text(max_size) +
                                       " that the receiver takes; raise `max_size` there");
}

}  // namespace verbena
