#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "verbena/error.hpp"

namespace verbena {

enum class Status {
  kCompleted,  // The destination owns the workload.
  kFailed,     // The source owns it, and it is running there.
  kCancelled,  // As kFailed.
  kInDoubt,    // The source is paused with its memory whole; the destination may be running.
  // In postcopy, at the destination: the workload runs here, but some pages never came. They stay
  // missing, and a thread that touches one waits for ever. Or, as the error then says, the workload
  // itself has left some with the wrong bytes.
  kIncomplete,
};

enum class Mode {
  kPrecopy,   // Memory moves while the workload runs at the source.
  kPostcopy,  // The workload moves at once, and its memory follows.
  kAuto,      // Precopy while it gains; then postcopy, if both ends allow it and can do it.
};

enum class Protocol { kVerbena, kQemu };

enum class Security {
  kNone,
  kAuthenticated,  // Both ends held the key. Messages and state were encrypted, but not pages.
  kEncrypted,      // The pages were too.
};

// Each page counts once for each time that it was moved.
struct PageCounts {
  std::uint64_t normal = 0;
  std::uint64_t zero = 0;       // Named in a message; their bytes did not travel.
  std::uint64_t requested = 0;  // Of those two, the ones fetched out of turn for a fault.
  std::uint64_t missing = 0;    // With Status::kIncomplete.
};

// The pages that were compared in the pause with their checksums as they were sent.
struct Verification {
  std::uint64_t compared = 0;
  std::uint64_t mismatched = 0;  // Of those, the ones that had changed unseen and were sent again.
};

// Everything that the verbs calls of both ends carried.
struct ByteCounts {
  std::uint64_t payload = 0;  // The bytes of normal pages.
  std::uint64_t control = 0;  // Messages with their headers, the state included.
  std::uint64_t resent = 0;   // Payload in flight when the link broke; in neither of the above.
  std::uint64_t saved = 0;    // What compression took off the payload and the state.
  [[nodiscard]] std::uint64_t total() const {
    return payload + control - std::min(saved, payload + control);
  }
};

// These add up to `Report::total`.
struct PhaseTimes {
  std::chrono::nanoseconds setup{};     // Until the regions are agreed and tracking is armed.
  std::chrono::nanoseconds precopy{};   // The rounds in which the workload runs.
  std::chrono::nanoseconds handover{};  // From the pause until the workload runs again.
  std::chrono::nanoseconds postcopy{};  // From then until the last page is in place.
};

// The waits of the workload's threads for missing pages, each from when the engine heard of it.
struct Faults {
  struct Bucket {
    std::chrono::nanoseconds below{};
    std::uint64_t count = 0;
  };
  std::vector<Bucket> histogram;       // Those that are not empty, shortest first.
  std::chrono::nanoseconds blocked{};  // The sum of all waits.

  [[nodiscard]] std::uint64_t count() const {
    std::uint64_t sum = 0;
    for (const Bucket& bucket : histogram) sum += bucket.count;
    return sum;
  }
  // The time that `share` of the waits stayed below; zero if there were none.
  [[nodiscard]] std::chrono::nanoseconds percentile(double share) const {
    double rest = share * static_cast<double>(count());
    for (const Bucket& bucket : histogram) {
      rest -= static_cast<double>(bucket.count);
      if (rest <= 0) return bucket.below;
    }
    return {};
  }
};

// One pass over memory. Postcopy counts as one.
struct Pass {
  std::chrono::nanoseconds began{};  // From the connection on.
  std::chrono::nanoseconds duration{};
  std::uint64_t dirty = 0;    // The bytes of memory that it covered,
  std::uint64_t payload = 0;  // and of those the ones that were not zeros.
};

struct Progress {
  std::chrono::nanoseconds elapsed{};  // From the connection on.
  std::uint64_t payload = 0;           // As in ByteCounts, so far.
  bool is_postcopy = false;            // It counts as one last round.
  std::uint32_t round = 0;             // The first is 1.
  std::uint64_t round_size = 0;        // Bytes of memory that this round covers.
  std::uint64_t round_done = 0;        // Of those, the bytes in place.
  double rate = 0;                     // Bytes a second, recently.
  double dirty_rate = 0;               // Bytes a second, over the last round.
  // Nothing while it is unknown, or the migration is not converging.
  std::optional<std::chrono::milliseconds> time_left;
};

struct Report {
  Status status = Status::kFailed;
  std::optional<Error> error;  // Present unless the status is kCompleted.
  Protocol protocol = Protocol::kVerbena;
  Security security = Security::kNone;
  Mode mode = Mode::kPrecopy;  // As it ended, so never kAuto.
  std::string device;          // Its verbs name, such as "verbena0"; empty if none was opened.
  std::string link;     // "local" or "tcp" on that device only; "roce", "infiniband" or "iwarp".
  std::string tracker;  // How written pages were found; at the source only.
  std::chrono::nanoseconds total{};     // From the connection on.
  std::chrono::nanoseconds downtime{};  // From the call to pause until the workload runs again.
  PhaseTimes phases;
  std::uint32_t rounds = 0;
  std::vector<Pass> history;  // Of the first 1,000 of them.
  std::size_t page_size = 0;
  PageCounts pages;
  ByteCounts bytes;
  Faults faults;
  std::uint32_t reconnections = 0;
  Verification verification;  // At the source only.
};

}  // namespace verbena
