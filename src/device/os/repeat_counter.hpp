#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

namespace verbena::device {

// Decides which findings are printed, and which are only counted. It does no I/O.
//
// Findings are of one kind if they differ only in their numbers. The first few of a kind are
// printed, so that they name several objects, unless they differ only in their wr_id.
class RepeatCounter {
 public:
  using Time = std::chrono::steady_clock::time_point;

  // Both return the lines to print.
  std::vector<std::string> take(const std::string& finding, Time now);
  std::vector<std::string> flush();

 private:
  struct Kind {
    std::set<std::string> printed;
    std::string latest;
    std::uint64_t repeats = 0;  // Since the last line about them.
    Time last_line;
  };

  static std::string count_of(Kind& kind);

  std::map<std::string, Kind> kinds_;
};

}  // namespace verbena::device
