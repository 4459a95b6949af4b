#pragma once

#include <cstddef>
#include <cstdint>

namespace verbena::cli::demo {

// The workload's unit, whatever the system's page size.
constexpr std::size_t kPageSize = 4096;

// What a page holds after it has been rewritten `generation` times. No word of it is zero, and
// every word differs with the seed, the page and the generation.
class Pattern {
 public:
  Pattern(std::uint64_t seed, std::uint64_t page, std::uint64_t generation)
      : first_word_(mix(mix(seed + page) + generation) | 1) {}

  void write(std::byte* page) const {
    auto* words = reinterpret_cast<std::uint64_t*>(page);
    std::uint64_t word = first_word_;
    for (std::size_t i = 0; i < kWords; ++i, word += kStep) words[i] = word;
  }

  [[nodiscard]] bool matches(const std::byte* page) const {
    const auto* words = reinterpret_cast<const std::uint64_t*>(page);
    std::uint64_t word = first_word_;
    std::uint64_t difference = 0;
    for (std::size_t i = 0; i < kWords; ++i, word += kStep) difference |= words[i] ^ word;
    return difference == 0;
  }

 private:
  static constexpr std::size_t kWords = kPageSize / sizeof(std::uint64_t);
  static constexpr std::uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
  static constexpr std::uint64_t kStep = kGoldenRatio << 1;  // Even, so that words stay odd.

  static std::uint64_t mix(std::uint64_t value) {
    for (int round = 0; round < 3; ++round) value = (value ^ value >> 32) * kGoldenRatio;
    return value;
  }

  std::uint64_t first_word_;
};

}  // namespace verbena::cli::demo
