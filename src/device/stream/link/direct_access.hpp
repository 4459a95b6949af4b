#pragma once

#include <sys/types.h>

#include <array>
#include <atomic>
#include <memory>

#include "device/memory/direct_writers.hpp"
#include "device/memory/key_refs.hpp"
#include "device/os/reactor.hpp"
#include "device/stream/link/shared_area.hpp"

namespace verbena::device {

// The two processes of a local link, as far as each can copy the other's memory by itself.
//
// Whatever cannot be done here is left to the memory's owner, who also names the error. So this
// only ever answers yes or no.
class DirectAccess final : public DirectWriter {
 public:
  enum class Direction { kRead, kWrite };

  static constexpr std::size_t kSharedCopy = 512 << 10;

  // The peer's side of one system call.
  class Batch {
   public:
    [[nodiscard]] std::size_t room() const { return pieces_.size() - count_; }
    [[nodiscard]] std::size_t count() const { return count_; }
    void truncate(std::size_t count) { count_ = count; }

   private:
    friend class DirectAccess;
    std::size_t count_ = 0;
    std::uint64_t exposure_ = 0;
    std::array<iovec, KeyRefs::kCapacity> pieces_;
    std::array<SharedGrantTable::Found, KeyRefs::kCapacity> grants_;
  };

  // The socket is kept open, and so tells the peer that we live, until our last copy has ended.
  explicit DirectAccess(PrivateFd socket);
  ~DirectAccess() override;

  [[nodiscard]] int socket() const { return socket_.get(); }
  // Whether the kernel looks set to allow the copy.
  [[nodiscard]] bool is_likely() const;

  // The stream's reader calls these once each, in this order; the second when the peer has done
  // the first.
  SharedArea& map_area(int file, std::size_t size, std::size_t own_end);
  void meet_peer();

  // Says what the peer may do to our memory. Returns once no write that it forbids can land.
  void expose(Access access);
  [[nodiscard]] bool peer_reads_directly() const { return own_keys_ && peer_->reads_directly != 0; }
  [[nodiscard]] bool is_usable() const { return is_usable_; }

  // Adds `size` bytes of the peer's SGEs, from `offset` on, if the peer grants the rights.
  [[nodiscard]] bool add(Batch& batch, SgeList sges, std::uint32_t rights, std::uint64_t offset = 0,
                         std::uint64_t size = UINT64_MAX) const;
  // True if all was copied, under grants that held throughout. From kSharedCopy bytes on, a batch
  // of one request is copied in no order, except that its last byte lands last. A batch to write
  // has WriteSlot::kCapacity pieces at most.
  [[nodiscard]] bool copy(Direction direction, Pieces local, const Batch& batch,
                          bool is_one_request);

  [[nodiscard]] bool is_writing() const override;
  void cancel_writes(const AddressRange& range) const override;

 private:
  // These take a part of `batch`.
  bool transfer(Direction direction, Pieces local, Pieces remote, const Batch& batch,
                WriteSlot& slot);
  bool transfer_shared(Direction direction, Pieces local, Pieces remote, const Batch& batch);
  [[nodiscard]] bool has_peer_gone() const;
  [[nodiscard]] bool is_still_granted(const Batch& batch) const;

  PrivateFd socket_;
  pid_t peer_pid_;
  SharedMapping area_;
  SharedEnd* own_ = nullptr;
  SharedEnd* peer_ = nullptr;
  DirectWrites* own_writes_ = nullptr;
  DirectWrites* peer_writes_ = nullptr;
  std::shared_ptr<KeyMirror> own_keys_;  // Without them, no claim of the peer's to copy is true.
  std::shared_ptr<SharedMapping> peer_keys_;  // Set before `is_usable_`.
  std::atomic<bool> is_usable_ = false;
  std::atomic<bool> can_cancel_writes_ = false;  // Otherwise the peer is never allowed any.
  Clock::time_point peer_seen_;                  // Guarded, like `copy`, by the queue pair's mutex.
};

}  // namespace verbena::device
