#pragma once

#include <optional>
#include <string_view>

#include "cli/unpack/input.hpp"

namespace verbena::cli {

// The program that makes files which begin so, if it is one of those that `decompress` reads.
std::optional<std::string_view> compression_of(qemu::View start);

// Fails if the data is cut short, or does not match its checksum.
Expected<> decompress(std::string_view compression, const Input& input, const Output& output);

}  // namespace verbena::cli
