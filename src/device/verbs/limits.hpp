#pragma once

// What ibv_query_device reports, and the device enforces.

#include <cstdint>

#include "device/memory/key_refs.hpp"

namespace verbena::device::limits {

inline constexpr std::uint32_t kDomains = 1 << 16;
inline constexpr std::uint32_t kRegions = KeyTable::kCapacity - (1 << 16);
inline constexpr std::uint32_t kWindows = 1 << 16;
inline constexpr std::uint32_t kCompletionQueues = 1 << 16;
inline constexpr std::uint32_t kCompletions = (1 << 22) - 1;
inline constexpr std::uint32_t kQueuePairs = 1 << 16;
inline constexpr std::uint32_t kSharedQueues = 1 << 14;
inline constexpr std::uint32_t kAddressHandles = 1 << 20;
inline constexpr std::uint32_t kWorkRequests = 1 << 15;
inline constexpr std::uint32_t kMinInline = 64;
inline constexpr std::uint32_t kMaxInline = 1024;
inline constexpr std::uint32_t kReadDepth = 128;
inline constexpr std::uint32_t kMessage = 1U << 31;
inline constexpr std::uint32_t kDatagram = 4096;
inline constexpr std::uint32_t kMulticastGroups = 256;
inline constexpr std::uint32_t kGroupMembers = 64;
inline constexpr std::uint64_t kRegionSize = std::uint64_t{1} << 56;
inline constexpr int kCompletionVectors = 4;
inline constexpr std::uint8_t kPort = 1;

}  // namespace verbena::device::limits
