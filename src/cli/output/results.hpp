#pragma once

// What the commands find, and the rest of this folder shows.

#include <optional>
#include <string>
#include <vector>

#include "verbena/report.hpp"

namespace verbena::cli {

// How a migrating command ended.
struct Outcome {
  Report report;
  // Only the demo has these.
  std::optional<bool> verified;       // The destination found every byte right.
  std::optional<bool> source_intact;  // After a failure, so did the source.
  bool is_stream = false;             // A pipe or a tunnel, which has no pages or rounds.
  std::optional<std::string> output;  // The new file, with --output-dir.
};

// How one of a tunnel's connections ended.
struct ConnectionOutcome {
  std::uint64_t number = 0;
  Report report;
  std::string peer;
  std::uint64_t sent = 0;
  std::uint64_t received = 0;
};

inline bool is_of_a_stream(const Progress& progress) { return progress.round == 0; }

// What `inspect` finds in a saved guest.
struct GuestSummary {
  struct Block {
    std::string name;
    std::uint64_t size = 0;
    std::uint64_t zero_size = 0;
  };
  // From the description that QEMU puts after the device state.
  struct Device {
    std::string name;
    std::uint64_t count = 0;
  };

  std::vector<std::string> format;  // Its layers, outermost first.
  std::uint64_t file_size = 0;
  std::string machine;
  std::uint64_t page_size = 0;
  std::vector<Block> blocks;
  std::uint64_t ram_size = 0;  // This and the next are the blocks' sums.
  std::uint64_t zero_size = 0;
  std::uint64_t device_state_size = 0;
  std::vector<Device> devices;
  std::vector<std::string> qemu_options;  // One word each.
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
