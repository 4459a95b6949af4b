#pragma once

#include <string>
#include <vector>

namespace verbena::cli {

// One thing that `doctor` looked at.
struct Finding {
  std::string name;
  bool ok = false;
  std::string detail;
  std::string remedy;      // Empty if it is ok.
  bool essential = false;  // Without it nothing can migrate.
};

// Tries what Verbena needs or gains from. Call it before any thread starts.
std::vector<Finding> examine_machine();

}  // namespace verbena::cli
