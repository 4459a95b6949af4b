#pragma once

#include <optional>

#include "cli/commands.hpp"
#include "verbena/report.hpp"

namespace verbena::cli {

// How a migrating command ended.
struct Outcome {
  Report report;
  // Only the demo has these.
  std::optional<bool> verified;       // The destination found every byte right.
  std::optional<bool> source_intact;  // After a failure, so did the source.
};

// For a failure outside the engine.
Report failure_report(Error error);

// The settings' options, with progress and notices going to the console.
SendOptions console_options(const MigrationSettings& settings, std::stop_token cancel);

// Prints the figures of a completed migration.
void summarize(const Report& report);
void summarize_faults(const Report& report);

// Prints the error, if there is one, and the JSON object, if it is wanted.
ExitStatus conclude(const Outcome& outcome, const MigrationSettings& settings);

}  // namespace verbena::cli
