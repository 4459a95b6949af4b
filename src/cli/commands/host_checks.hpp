#pragma once

#include <vector>

#include "cli/output/results.hpp"

namespace verbena::cli {

// Tries what Verbena needs or gains from. Call it before any thread starts.
std::vector<Finding> examine_machine();

}  // namespace verbena::cli
