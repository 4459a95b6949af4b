#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>

namespace verbena {

// An integer as it travels. It needs no alignment, so a structure of these has no padding.
template <std::unsigned_integral T>
class BigEndian {
 public:
  constexpr BigEndian() = default;
  constexpr BigEndian(T value) {
#pragma GCC unroll 8
    for (std::size_t i = 0; i < sizeof(T); ++i) {
      bytes_[i] = static_cast<std::uint8_t>(value >> (8 * (sizeof(T) - 1 - i)));
    }
  }

  [[nodiscard]] constexpr T value() const {
    T result = 0;
#pragma GCC unroll 8
    for (std::size_t i = 0; i < sizeof(T); ++i) {
      result |= static_cast<T>(static_cast<T>(bytes_[i]) << (8 * (sizeof(T) - 1 - i)));
    }
    return result;
  }

  friend constexpr bool operator==(const BigEndian&, const BigEndian&) = default;

 private:
  std::array<std::uint8_t, sizeof(T)> bytes_{};
};

using Be16 = BigEndian<std::uint16_t>;
using Be32 = BigEndian<std::uint32_t>;
using Be64 = BigEndian<std::uint64_t>;

}  // namespace verbena
