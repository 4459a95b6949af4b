#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

namespace verbena {

// One line of valid UTF-8: control characters and stray bytes become \xNN.
std::string printable(std::string_view text);

// Such as "1.5 GiB".
std::string size_text(double bytes);
inline std::string size_text(std::uint64_t bytes) { return size_text(static_cast<double>(bytes)); }
// Such as "30 ms" or "2.5 s".
std::string duration_text(std::chrono::duration<double> time);

}  // namespace verbena
