#include "device/stream/link/write_slot.hpp"

#include <sys/syscall.h>
#include <sys/uio.h>

#include "device/os/threads.hpp"
#include "device/os/waiting.hpp"

namespace verbena::device {
namespace {

// The kernel refuses a length with this bit. Being one bit, it cannot be seen half set.
constexpr std::size_t kCancelled = ~(SIZE_MAX >> 1);
// Most calls end sooner than /proc could be asked about their thread.
constexpr int kLooksBeforeAsking = 16;

}  // namespace

WriteSlot::Call::Call(WriteSlot& slot, Pieces remote)
    : slot_(slot),
      sequence_(slot.sequence_.load(std::memory_order_relaxed) | 1),
      count_(std::min(remote.size(), kCapacity)) {
  // An owner that sees any of this also sees that the call before has ended.
  for (std::size_t i = 0; i < count_; ++i) {
    slot.pieces_[i].address.store(reinterpret_cast<std::uintptr_t>(remote[i].iov_base),
                                  std::memory_order_release);
    slot.pieces_[i].length.store(remote[i].iov_len, std::memory_order_release);
  }
  slot.count_.store(static_cast<std::uint32_t>(count_), std::memory_order_release);
  slot.thread_.store(this_thread_id(), std::memory_order_release);
  slot.sequence_ = sequence_;
}

ssize_t WriteSlot::Call::write(pid_t owner, Pieces local) const {
  return process_vm_writev(owner, local.data(), local.size(),
                           reinterpret_cast<const iovec*>(slot_.pieces_.data()), count_, 0);
}

bool WriteSlot::overlaps(const AddressRange& range) const {
  return std::ranges::any_of(std::span(pieces_).first(std::min<std::size_t>(count_, kCapacity)),
                             [&range](const Piece& piece) {
                               return range.overlaps({piece.address, piece.length & ~kCancelled});
                             });
}

// Whatever is read or spoilt here may belong to a later call. Then the one that mattered has ended,
// and the later one at worst goes as frames instead.
void WriteSlot::cancel(const AddressRange& range, pid_t writer,
                       const std::function<bool()>& has_exited) {
  const std::uint64_t call = sequence_;
  if (call % 2 == 0 || !overlaps(range)) return;
  const pid_t thread = thread_;
  pieces_[0].length |= kCancelled;
  int looks = 0;
  wait_until([&] {
    return sequence_ != call ||
           (++looks > kLooksBeforeAsking &&
            (has_exited() || is_outside_system_call(writer, thread, SYS_process_vm_writev)));
  });
}

}  // namespace verbena::device
