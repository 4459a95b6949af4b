#pragma once

// How two releases agree on what to speak. docs/protocol.md describes how it travels.

#include <algorithm>
#include <cstdint>
#include <optional>

namespace verbena::session {

// What one end can speak.
struct Support {
  std::uint16_t oldest = 1;
  std::uint16_t newest = 1;        // At most 256.
  std::uint32_t capabilities = 0;  // One bit of 24 for each optional feature.

  // The newest version and the capabilities as one word. The first release sends zero there.
  [[nodiscard]] std::uint32_t word() const { return (newest - 1U) << 24 | capabilities; }
  static Support from(std::uint16_t oldest, std::uint32_t word) {
    const auto newest = static_cast<std::uint16_t>((word >> 24) + 1);
    return {oldest, std::max(oldest, newest), word & 0xffffff};
  }
};

constexpr std::uint32_t kKnowsLabels = 1;   // A migration may begin with a name for what it moves.
constexpr std::uint32_t kKnowsStreams = 2;  // A session may carry a stream instead of a migration.
// Offers may be compressed, pushed or enclosed, and the state may travel in offers.
constexpr std::uint32_t kKnowsAnnexes = 4;

// This release. A new message or field gets a capability if it is optional, or else a version.
constexpr Support kSupport{.capabilities = kKnowsLabels | kKnowsStreams | kKnowsAnnexes};
// No receiver has it. Every sender claims it, so that receivers keep ignoring what they do not
// know.
constexpr std::uint32_t kReservedCapability = 1 << 23;

// What both ends use in one session.
struct Terms {
  std::uint16_t version = 1;
  std::uint32_t capabilities = 0;

  [[nodiscard]] std::uint32_t word() const {
    return Support{version, version, capabilities}.word();
  }
  friend bool operator==(const Terms&, const Terms&) = default;
};

// The newest version that both speak, if there is one, and the capabilities that both have.
inline std::optional<Terms> agree(const Support& one, const Support& other) {
  const std::uint16_t version = std::min(one.newest, other.newest);
  if (version < std::max(one.oldest, other.oldest)) return std::nullopt;
  return Terms{version, one.capabilities & other.capabilities};
}

}  // namespace verbena::session
