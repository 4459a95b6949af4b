#pragma once

#include <functional>

#include "cli/settings.hpp"

namespace verbena::cli {

// Faults, traces and totals span all of a command's processes, so someone must outlive them. This
// calls `start` in a child, passes signals on to it, and ends as it does, after closing the trace
// and reporting on the run.
ExitStatus supervise(const RunCommand& command, const std::function<ExitStatus()>& start);

}  // namespace verbena::cli
