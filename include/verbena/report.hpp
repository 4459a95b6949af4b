#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>

#include "verbena/error.hpp"

namespace verbena {

enum class Status {
  kCompleted,  // The destination owns the workload.
  kFailed,     // The source owns it, and it is running there.
  kCancelled,  // As kFailed.
  kInDoubt,    // The source is paused with its memory whole; the destination may be running.
};

// Each page counts once for each time that it was moved.
struct PageCounts {
  std::uint64_t normal = 0;
  std::uint64_t zero = 0;       // Named in a message; their bytes did not travel.
  std::uint64_t requested = 0;  // Asked for by the destination, out of turn.
};

// Everything that the verbs calls of both ends carried.
struct ByteCounts {
  std::uint64_t payload = 0;  // The bytes of normal pages.
  std::uint64_t control = 0;  // Messages with their headers, the state included.
  [[nodiscard]] std::uint64_t total() const { return payload + control; }
};

// These add up to `Report::total`.
struct PhaseTimes {
  std::chrono::nanoseconds setup{};     // Until the regions are agreed and tracking is armed.
  std::chrono::nanoseconds precopy{};   // The rounds in which the workload runs.
  std::chrono::nanoseconds handover{};  // From the pause to the end.
};

struct Progress {
  std::uint32_t round = 0;       // The first is 1.
  std::uint64_t round_size = 0;  // Bytes of memory that this round covers.
  std::uint64_t round_done = 0;  // Of those, the bytes in place.
  double rate = 0;               // Bytes a second, recently.
  double dirty_rate = 0;         // Bytes a second, over the last round.
  // Nothing while it is unknown, or the migration is not converging.
  std::optional<std::chrono::milliseconds> time_left;
};

struct Report {
  Status status = Status::kFailed;
  std::optional<Error> error;  // Present unless the status is kCompleted.
  std::string device;          // Its verbs name, such as "verbena0"; empty if none was opened.
  std::string link;     // "local" or "tcp" on that device, else "roce", "infiniband" or "iwarp".
  std::string tracker;  // How written pages were found; at the source only.
  std::chrono::nanoseconds total{};     // From the connection on.
  std::chrono::nanoseconds downtime{};  // From the call to pause until the workload runs again.
  PhaseTimes phases;
  std::uint32_t rounds = 0;
  std::size_t page_size = 0;
  PageCounts pages;
  ByteCounts bytes;
};

}  // namespace verbena
