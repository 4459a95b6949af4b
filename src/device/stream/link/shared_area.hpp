#pragma once

// The memory that the two ends of a local link share: this structure, then each end's ring of
// bytes. The peer can change any of it at any time, so each value is read once and checked.

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "device/stream/link/write_slot.hpp"

namespace verbena::device {

// Far enough apart that no two processors' writes meet in a pair of cache lines.
inline constexpr std::size_t kApart = 128;

// What a polling reader watches: how far a ring is written, and a copy of the bytes just before
// that. A short message thus reaches the other core in one cache line.
class RingHead {
 public:
  using Tail = std::array<std::uint64_t, 7>;

  void post(std::uint64_t end, const Tail& tail) {
    end_.store(0, std::memory_order_relaxed);
    for (std::size_t i = 0; i < tail.size(); ++i)
      tail_[i].store(tail[i], std::memory_order_release);
    end_.store(end, std::memory_order_release);
  }

  [[nodiscard]] std::uint64_t end() const { return end_.load(std::memory_order_acquire); }

  // Nothing if a later notice has begun to replace it.
  [[nodiscard]] std::optional<Tail> tail_before(std::uint64_t seen_end) const {
    Tail tail;
    for (std::size_t i = 0; i < tail.size(); ++i)
      tail[i] = tail_[i].load(std::memory_order_acquire);
    return end() == seen_end ? std::optional(tail) : std::nullopt;
  }

 private:
  std::atomic<std::uint64_t> end_;
  std::array<std::atomic<std::uint64_t>, Tail().size()> tail_;
};

struct SharedEnd {
  // The ring that this end writes and the other reads. Both counts only grow.
  alignas(kApart) std::atomic<std::uint64_t> written;
  alignas(kApart) std::atomic<std::uint64_t> consumed;
  alignas(kApart) RingHead head;
  alignas(kApart) std::atomic<std::uint32_t> reader_sleeps;
  std::atomic<std::uint32_t> writer_sleeps;

  // How the other end finds this one's keys.
  alignas(kApart) std::atomic<std::uint64_t> identity;
  std::atomic<std::uint64_t> identity_address;
  std::atomic<std::int32_t> key_file;
  std::atomic<std::uint32_t> reads_directly;
  std::atomic<std::uint64_t> exposure;  // A packed Access: what the other end may do here.

  // Odd while this end is in one. Only a peer that knows no DirectWrites reads it.
  alignas(kApart) std::atomic<std::uint64_t> direct_writes;
};

// One end's calls of process_vm_writev, laid open so that the other end can cancel them.
struct alignas(kApart) DirectWrites {
  // The number of that system call, which also shows that the ends agree on the size of an iovec.
  // It is zero if this end's writes cannot be cancelled, as in release 0.1.
  std::atomic<std::uint32_t> system_call;
  WriteSlot of_caller;
  WriteSlot of_helper;
};

struct alignas(4096) SharedArea {
  std::array<SharedEnd, 2> ends;  // The dialler's first.
  std::array<DirectWrites, 2> writes;
};
static_assert(sizeof(SharedArea) == 4096, "every release expects the rings to start there");

}  // namespace verbena::device
