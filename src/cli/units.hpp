#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

#include "account/text.hpp"
#include "verbena/error.hpp"

namespace verbena::cli {

// Bytes, in powers of 1024: "4096", "512m", "1.5G", "2GiB". Less than 8 EiB.
Result<std::uint64_t> parse_size(std::string_view text);
// Bytes a second: a size, or bits in powers of 1000 ("10Gbit"), with or without "/s".
Result<std::uint64_t> parse_rate(std::string_view text);
// A number and one of us, ms, s, m, h. At most a year, so that a deadline cannot overflow.
Result<std::chrono::microseconds> parse_time(std::string_view text);

// The command writes figures as the engine's messages do.
using verbena::size_text;
inline std::string size_text(std::uint64_t bytes) { return size_text(static_cast<double>(bytes)); }

}  // namespace verbena::cli
