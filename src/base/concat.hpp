#pragma once

// Building messages without a formatting library, which the device would have to carry.

#include <array>
#include <charconv>
#include <concepts>
#include <cstdint>
#include <string>
#include <string_view>

namespace verbena {

struct Hex {
  std::uint64_t value;
};

inline void append(std::string& text, std::string_view part) { text += part; }
void append(std::string& text, std::integral auto number) { text += std::to_string(number); }

inline void append(std::string& text, Hex number) {
  std::array<char, 16> digits;
  text += "0x";
  text.append(digits.data(), std::to_chars(digits.begin(), digits.end(), number.value, 16).ptr);
}

[[gnu::cold]] std::string concat(const auto&... parts) {
  std::string text;
  (append(text, parts), ...);
  return text;
}

}  // namespace verbena
