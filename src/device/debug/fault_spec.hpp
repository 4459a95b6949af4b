#pragma once

// The grammar of faults, which `verbena run` checks and the device obeys. docs/faults.md has it.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <infiniband/verbs.h>

#include "base/units.hpp"

namespace verbena::device::faults {

enum class Kind {
  kCut,
  kSilence,
  kPortDown,
  kDelay,
  kJitter,
  kBandwidth,
  kFail,
  kRnr,
  kLose,
  kReorder,
  kDuplicate,
  kCorrupt,
  kLateCompletion,
  kRegistration,
  kMemlock,
  kReject,
  kUnreachable,
  kConnectTimeout,
  kNoTimewait,
};

// What a fault counts.
enum Operation : unsigned {
  kSend = 1,
  kWrite = 2,
  kRead = 4,
  kAtomic = 8,
  kReceive = 16,
  kAcknowledgement = 32,  // These two are packets of the RoCE link.
  kManagement = 64,
  kRegister = 128,
  kConnect = 256,
  kDisconnect = 512,
};

struct Fault {
  using Time = std::chrono::microseconds;

  std::string text;  // As it was written.
  Kind kind{};
  std::optional<Time> time;  // Its value is one of these three, or none.
  std::uint64_t bytes = 0;
  ibv_wc_status status = IBV_WC_SUCCESS;

  unsigned operations = 0;
  std::uint64_t queue_pair = 0;  // This and the next three count from 1; 0 is "not given".
  std::uint64_t nth = 0;
  std::uint64_t every = 0;
  std::uint64_t times = 0;
  std::optional<std::uint64_t> after_bytes;
  std::optional<Time> after_time;
  std::optional<double> probability;
  std::optional<Time> length;
  std::string process;  // Empty for any.
  std::optional<std::uint32_t> rank;

  // It begins a state, which `length` bounds, instead of touching one operation.
  [[nodiscard]] bool is_episode() const {
    return kind <= Kind::kPortDown || (kind == Kind::kRnr && length);
  }
  // On the RoCE link it touches packets, and no whole messages.
  [[nodiscard]] bool is_for_packets() const {
    return kind >= Kind::kLose && kind <= Kind::kCorrupt;
  }
  [[nodiscard]] bool has_remote_status() const {
    return status > IBV_WC_LOC_PROT_ERR && status < IBV_WC_FATAL_ERR;
  }
  // It needs no operation to set it off.
  [[nodiscard]] bool goes_by_the_clock() const {
    return kind <= Kind::kPortDown && after_time && nth + every == 0 && !probability;
  }
  // It concerns the process, and no one queue pair.
  [[nodiscard]] bool is_process_wide() const {
    return operations >= kRegister ||
           (kind == Kind::kPortDown && goes_by_the_clock() && queue_pair == 0);
  }
};

inline constexpr std::size_t kMaxFaults = 64;

// Faults are separated by ';'.
Parsed<std::vector<Fault>> parse_faults(std::string_view text);
Parsed<std::uint64_t> parse_seed(std::string_view text);

}  // namespace verbena::device::faults
