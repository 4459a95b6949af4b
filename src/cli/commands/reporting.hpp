#pragma once

#include <functional>

#include "cli/output/results.hpp"
#include "cli/settings.hpp"

namespace verbena::cli {

// For a failure outside the engine.
Report failure_report(Error error);

// Prints the figures of a completed migration.
void summarize(const Report& report);
void summarize_faults(const Report& report);

// Calls `migrate` with options that show progress and heed Ctrl-C. Then prints its error, if there
// is one, and gives the JSON object and the page, if they are wanted.
ExitStatus run_and_report(const MigrationSettings& settings,
                          const std::function<Outcome(SendOptions options)>& migrate);

}  // namespace verbena::cli
