#pragma once

// How a user tells this process from the others of a job.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace verbena::device {

// As its launcher has put it in the environment.
std::optional<std::uint32_t> process_rank();

// Whether it is the name of the program, or of the script that the program runs.
bool process_is_named(std::string_view name);

// Such as "rping[4242]" or "solver[4242] rank 3".
std::string process_label();

}  // namespace verbena::device
