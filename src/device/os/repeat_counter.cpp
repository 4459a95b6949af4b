#include "device/os/repeat_counter.hpp"

#include <utility>

#include "base/concat.hpp"

namespace verbena::device {
namespace {

constexpr std::size_t kMostOfAKind = 8;
constexpr std::size_t kMostKinds = 1024;  // A peer can choose some of the words.
constexpr auto kCountInterval = std::chrono::seconds(10);

// Drops the numbers, decimal or hexadecimal, that follow `lead`.
std::string without_numbers(std::string_view text, std::string_view lead) {
  std::string kept;
  for (std::size_t next = 0; next < text.size();) {
    if (text[next] >= '0' && text[next] <= '9' && kept.ends_with(lead)) {
      next = text.find_first_not_of("0123456789abcdefx", next);
    } else {
      kept += text[next++];
    }
  }
  return kept;
}

}  // namespace

std::string RepeatCounter::count_of(Kind& kind) {
  const std::uint64_t repeats = std::exchange(kind.repeats, 0);
  return concat("repeated ", repeats, repeats == 1 ? " more time" : " more times",
                ", last as: ", kind.latest);
}

std::vector<std::string> RepeatCounter::take(const std::string& finding, Time now) {
  std::vector<std::string> lines;
  const std::string shape = without_numbers(finding, "");
  if (kinds_.size() == kMostKinds && !kinds_.contains(shape)) {
    lines = flush();
    kinds_.clear();
  }

  Kind& kind = kinds_[shape];
  if (kind.printed.size() < kMostOfAKind &&
      kind.printed.insert(without_numbers(finding, "wr_id ")).second) {
    lines.push_back(finding);
  } else {
    kind.latest = finding;
    ++kind.repeats;
    if (now - kind.last_line < kCountInterval) return lines;
    lines.push_back(count_of(kind));
  }
  kind.last_line = now;
  return lines;
}

std::vector<std::string> RepeatCounter::flush() {
  std::vector<std::string> lines;
  for (auto& [shape, kind] : kinds_) {
    if (kind.repeats != 0) lines.push_back(count_of(kind));
  }
  return lines;
}

}  // namespace verbena::device
