#pragma once

// The two ways to walk a layout of wire.hpp. A field of more than 32 bits starts at a whole byte.

#include <algorithm>
#include <cstdint>
#include <span>

namespace verbena::device::roce {

constexpr std::uint64_t low_bits(std::uint64_t value, unsigned bits) {
  return bits == 64 ? value : value & ((std::uint64_t{1} << bits) - 1);
}

// The space must be large enough.
class FieldWriter {
 public:
  explicit FieldWriter(std::span<std::byte> space) : rest_(space) {}

  [[gnu::always_inline]] void operator()(auto value, unsigned bits) {
    held_ = (bits == 64 ? 0 : held_ << bits) | low_bits(static_cast<std::uint64_t>(value), bits);
    for (held_bits_ += bits; held_bits_ >= 8; rest_ = rest_.subspan(1)) {
      rest_.front() = static_cast<std::byte>(held_ >> (held_bits_ -= 8));
    }
  }
  void always(unsigned value, unsigned bits) { (*this)(value, bits); }
  void usually(unsigned value, unsigned bits) { (*this)(value, bits); }
  [[gnu::always_inline]] void reserved(unsigned bits) {
    for (; bits > 32; bits -= 32) (*this)(0, 32);
    (*this)(0, bits);
  }
  void bytes(const auto& values) {
    for (const auto value : values) (*this)(value, 8);
  }

  [[nodiscard]] std::size_t bytes_left() const { return rest_.size(); }

 private:
  std::span<std::byte> rest_;
  std::uint64_t held_ = 0;
  unsigned held_bits_ = 0;
};

// Past the end it reads zeros, and is no longer sound.
class FieldReader {
 public:
  explicit FieldReader(std::span<const std::byte> bytes) : rest_(bytes) {}

  template <class T>
  [[gnu::always_inline]] void operator()(T& value, unsigned bits) {
    value = static_cast<T>(take(bits));
  }
  void always(unsigned value, unsigned bits) { is_sound_ = take(bits) == value && is_sound_; }
  void usually(unsigned /*value*/, unsigned bits) { take(bits); }
  [[gnu::always_inline]] void reserved(unsigned bits) {
    for (; bits > 32; bits -= 32) take(32);
    take(bits);
  }
  void bytes(auto&& values) {
    for (auto& value : values) (*this)(value, 8);
  }

  [[nodiscard]] std::size_t bytes_left() const { return rest_.size(); }
  [[nodiscard]] bool is_sound() const { return is_sound_; }

 private:
  [[gnu::always_inline]] std::uint64_t take(unsigned bits) {
    for (; held_bits_ < bits; held_bits_ += 8) {
      held_ <<= 8;
      if (rest_.empty()) {
        is_sound_ = false;
      } else {
        held_ |= std::to_integer<std::uint64_t>(rest_.front());
        rest_ = rest_.subspan(1);
      }
    }
    return low_bits(held_ >> (held_bits_ -= bits), bits);
  }

  std::span<const std::byte> rest_;
  std::uint64_t held_ = 0;
  unsigned held_bits_ = 0;
  bool is_sound_ = true;
};

}  // namespace verbena::device::roce
