#pragma once

#include <sys/types.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>

#include "device/memory/direct_writers.hpp"
#include "device/memory/pieces.hpp"

namespace verbena::device {

// The destination of one thread's process_vm_writev, in memory that the destination's owner shares.
//
// A writer can be stopped between checking a key and making the call, for any length of time. But
// the kernel reads the destination from here only when the call begins, so the owner can make the
// call fail by spoiling it. It then has to wait only for a call that has begun already, and signals
// and debuggers never stop a thread in the middle of that.
class alignas(64) WriteSlot {
 public:
  static constexpr std::size_t kCapacity = 32;

  // The writer's hold on the slot. It checks its rights after making one, and before `write`.
  class Call {
   public:
    Call(WriteSlot& slot, Pieces remote);
    Call(const Call&) = delete;
    Call& operator=(const Call&) = delete;
    ~Call() { slot_.sequence_.store(sequence_ + 1, std::memory_order_release); }

    // As process_vm_writev. A cancelled one writes nothing, and fails with EINVAL.
    [[nodiscard]] ssize_t write(pid_t owner, Pieces local) const;

   private:
    WriteSlot& slot_;
    const std::uint64_t sequence_;
    const std::size_t count_;
  };

  // For the owner, after it has taken the rights away. `cancel` returns once the call in the slot
  // can no longer change `range`.
  [[nodiscard]] bool is_in_use() const { return sequence_ % 2 != 0; }
  void cancel(const AddressRange& range, pid_t writer, const std::function<bool()>& has_exited);

 private:
  struct Piece {  // An iovec.
    std::atomic<std::uintptr_t> address;
    std::atomic<std::size_t> length;
  };
  static_assert(sizeof(Piece) == sizeof(iovec));

  [[nodiscard]] bool overlaps(const AddressRange& range) const;

  // Odd during a call. The writer sets the rest while it is even.
  std::atomic<std::uint64_t> sequence_;
  std::atomic<std::int32_t> thread_;
  std::atomic<std::uint32_t> count_;
  std::array<Piece, kCapacity> pieces_;
};

}  // namespace verbena::device
