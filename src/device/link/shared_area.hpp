#pragma once

// The memory that the two ends of a local link share: this structure, then each end's ring of
// bytes. The peer can change any of it at any time, so each value is read once and checked.

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

namespace verbena::device {

// Far enough apart that no two processors' writes meet in a pair of cache lines.
inline constexpr std::size_t kApart = 128;

struct SharedEnd {
  // The ring that this end writes and the other reads. Both counts only grow.
  alignas(kApart) std::atomic<std::uint64_t> written;
  alignas(kApart) std::atomic<std::uint64_t> consumed;
  alignas(kApart) std::atomic<std::uint32_t> reader_sleeps;
  std::atomic<std::uint32_t> writer_sleeps;

  // How the other end finds this one's keys.
  alignas(kApart) std::atomic<std::uint64_t> identity;
  std::atomic<std::uint64_t> identity_address;
  std::atomic<std::int32_t> key_file;
  std::atomic<std::uint32_t> reads_directly;
  std::atomic<std::uint64_t> exposure;  // A packed Access: what the other end may do here.

  alignas(kApart) std::atomic<std::uint64_t> direct_writes;  // Odd while this end is in one.
};

struct alignas(4096) SharedArea {
  std::array<SharedEnd, 2> ends;  // The dialler's first.
};

}  // namespace verbena::device
