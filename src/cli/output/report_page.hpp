#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <string>

#include "cli/output/results.hpp"

namespace verbena::cli {

// The payload that had moved by each time. However long the migration, it keeps a few hundred.
class Timeline {
 public:
  using Points = std::map<std::chrono::nanoseconds, std::uint64_t>;

  void add(const Progress& progress);
  [[nodiscard]] const Points& points() const { return points_; }

 private:
  Points points_;
  std::uint64_t updates_ = 0;
  std::uint64_t stride_ = 1;
};

// What `--report` writes: one HTML page that loads nothing and runs no script.
std::string page_text(const Outcome& outcome, const Timeline& timeline);

}  // namespace verbena::cli
