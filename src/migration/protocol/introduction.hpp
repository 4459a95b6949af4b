#pragma once

#include <optional>
#include <span>
#include <vector>

#include "migration/protocol/messages.hpp"

namespace verbena::migration {

// What a source says before it is let in: Hello, and then its regions.
struct Introduction {
  std::optional<Label> label;
  std::optional<Hello> hello;
  std::vector<RegionEntry> regions;
  std::uint64_t total_size = 0;

  // Takes the next message. True once there are no more to come.
  Expected<bool> operator()(std::span<const std::byte> bytes);
};

}  // namespace verbena::migration
