#pragma once

#include <memory>
#include <optional>

#include "rdma/protection_domain.hpp"
#include "tunnel/messages.hpp"
#include "tunnel/ring.hpp"

namespace verbena::tunnel {

// Registered memory for one direction's long chunks. Most streams carry bulk data in one direction
// at most, so it is made on first use. Its contents outlast a break.
class RingBuffer {
 public:
  static constexpr std::size_t kSmall = kMaxChunk;
  static constexpr std::size_t kLarge = 4 << 20;
  // A process has no more large ones than this, and none under a tight limit on locked memory.
  static constexpr int kMostLarge = 32;

  explicit RingBuffer(rdma::Access access) : access_(access) {}
  RingBuffer(const RingBuffer&) = delete;
  RingBuffer& operator=(const RingBuffer&) = delete;
  ~RingBuffer();

  // The size of chunk with which one can travel while the next is made.
  [[nodiscard]] std::size_t best_chunk() const { return is_large_ ? kMaxChunk : kSmall / 2; }
  [[nodiscard]] bool has_room(std::size_t size) const { return ring_.find(size).has_value(); }

  // Makes the memory and registers it, unless that has been done.
  Expected<const ibv_mr*> attach(const std::shared_ptr<rdma::ProtectionDomain>& domain);
  void detach();

  // It must be attached, and have room.
  std::span<std::byte> take(std::size_t size) {
    return pages_->bytes().subspan(ring_.take(size), size);
  }
  void release_oldest() { ring_.release_oldest(); }
  void release_all() { ring_.release_all(); }

 private:
  const rdma::Access access_;
  bool is_large_ = false;
  Ring ring_{kSmall};
  // Members die bottom-up, so the registration goes before what it uses.
  std::optional<rdma::Pages> pages_;
  std::shared_ptr<rdma::ProtectionDomain> domain_;
  rdma::Registration registration_;
};

}  // namespace verbena::tunnel
