#pragma once

#include <functional>

#include "cli/output/output_file.hpp"
#include "cli/output/results.hpp"
#include "cli/settings.hpp"

namespace verbena::cli {

// The library's messages name its fields, and the command's name the options that set them.
std::string with_option_names(std::string text);

void show(const Progress& progress, ProgressStyle style);
// `file` has been opened.
Result<> write_page(OutputFile& file, const std::string& html);
// Prints its error, if there is one, and the JSON object, if that is wanted.
ExitStatus conclude(const Outcome& outcome, const MigrationSettings& settings);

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
