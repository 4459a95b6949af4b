#pragma once

#include <functional>

#include "cli/settings.hpp"
#include "verbena/error.hpp"

// Work in a child process, for which this one stands in. No thread may have been started yet.
namespace verbena::cli {

// In the child: has the parent end with this status now, and goes on as a daemon.
using Detach = std::function<void(ExitStatus)>;

// Calls `work` in a child, passes signals on to it, and returns its wait status. Until it detaches,
// the child dies with this process.
Result<int> run_child(const std::function<ExitStatus(const Detach&)>& work);

// Returns the child's exit status, dies of its signal, or prints the error.
ExitStatus end_as_child(const Result<int>& status);

}  // namespace verbena::cli
