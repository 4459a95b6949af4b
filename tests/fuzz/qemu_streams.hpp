#pragma once

// QEMU's streams, in a shorthand that keeps inputs short.

#include "fuzz/target.hpp"
#include "qemu/support.hpp"

namespace verbena::fuzz {

// This byte and the next stand for the smallest page, filled with the latter.
inline constexpr std::byte kFillMark{0xfd};
inline constexpr std::size_t kFillSize = 1024;

inline Bytes expand(View input) {
  Bytes bytes;
  for (std::size_t i = 0; i < input.size(); ++i) {
    if (input[i] == kFillMark && i + 1 < input.size()) {
      bytes.insert(bytes.end(), kFillSize, input[++i]);
    } else {
      bytes.push_back(input[i]);
    }
  }
  return bytes;
}

// The bytes must not hold kFillMark.
inline Bytes abridge(View bytes) {
  Bytes input;
  while (!bytes.empty()) {
    const bool is_fill = bytes.size() >= kFillSize &&
                         std::ranges::count(bytes.first(kFillSize), bytes[0]) == kFillSize;
    if (is_fill) input.push_back(kFillMark);
    input.push_back(bytes[0]);
    bytes = bytes.subspan(is_fill ? kFillSize : 1);
  }
  return input;
}

}  // namespace verbena::fuzz
