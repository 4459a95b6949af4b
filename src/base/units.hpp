#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

#include <tl/expected.hpp>

namespace verbena {

// What is wrong with a user's text, and what would be right.
struct Mistake {
  std::string message;
};

template <class T>
using Parsed = tl::expected<T, Mistake>;

inline tl::unexpected<Mistake> mistake(std::string message) {
  return tl::unexpected(Mistake{std::move(message)});
}

// Bytes, in powers of 1024: "4096", "512m", "1.5G", "2GiB". Less than 8 EiB.
Parsed<std::uint64_t> parse_size(std::string_view text);
// Bytes a second: a size, or bits in powers of 1000 ("10Gbit"), with or without "/s".
Parsed<std::uint64_t> parse_rate(std::string_view text);
// A number and us, ms, s, m, min or h. At most a year, so that a deadline cannot overflow.
Parsed<std::chrono::microseconds> parse_time(std::string_view text);

}  // namespace verbena
