#pragma once

// What the commands find, and the rest of this folder shows.

#include <optional>
#include <string>

#include "verbena/report.hpp"

namespace verbena::cli {

// How a migrating command ended.
struct Outcome {
  Report report;
  // Only the demo has these.
  std::optional<bool> verified;       // The destination found every byte right.
  std::optional<bool> source_intact;  // After a failure, so did the source.
};

// One thing that `doctor` looked at.
struct Finding {
  std::string name;
  bool ok = false;
  std::string detail;
  std::string remedy;      // Empty if it is ok.
  bool essential = false;  // Without it nothing can migrate.
};

}  // namespace verbena::cli
