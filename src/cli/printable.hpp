#pragma once

#include <string>
#include <string_view>

namespace verbena::cli {

// `text` as one line of valid UTF-8: control characters and stray bytes become \xNN.
std::string printable(std::string_view text);

}  // namespace verbena::cli
