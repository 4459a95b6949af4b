#pragma once

#include <cstddef>
#include <span>
#include <string_view>

namespace verbena::memory {

// Stops at the first 64 bytes that are not zero, so a page in use costs one cache line.
// The memory may be changing; the answer then holds for no single moment.
bool is_zero(std::span<const std::byte> bytes);

struct ZeroDetector {
  std::string_view name;
  bool (*is_zero)(std::span<const std::byte>);
};

// Those that this processor can run, best first. `is_zero` uses the first.
std::span<const ZeroDetector> zero_detectors();

}  // namespace verbena::memory
