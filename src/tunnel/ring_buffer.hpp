#pragma once

#include <deque>
#include <memory>
#include <semaphore>

#include "rdma/protection_domain.hpp"
#include "tunnel/messages.hpp"
#include "tunnel/ring.hpp"

namespace verbena::tunnel {

// Registered memory for one direction's long chunks. Most streams carry bulk data in one direction
// at most, so it is made on first use. On a long path it gains segments. Its contents outlast a
// break.
class RingBuffer {
 public:
  static constexpr std::size_t kSmall = kMaxChunk;
  static constexpr std::size_t kLarge = 4 << 20;
  // A process has no more large first segments than this, and none under a tight limit on locked
  // memory. It has half as many further ones.
  static constexpr int kMostLarge = 32;
  static constexpr std::size_t kMostSegments = 8;

  explicit RingBuffer(rdma::Access access) : access_(access) {}

  // The size of chunk with which one can travel while the next is made.
  [[nodiscard]] std::size_t best_chunk() const { return is_large() ? kMaxChunk : kSmall / 2; }
  [[nodiscard]] bool has_room(std::size_t size) const;

  // Makes the memory and registers it, unless that has been done.
  Expected<> attach(const std::shared_ptr<rdma::ProtectionDomain>& domain);
  void detach();
  // Adds segments, as far as it may and can, until it holds so many bytes.
  void grow_to(std::uint64_t size);

  // These need it attached, and `take` needs room.
  std::span<std::byte> take(std::size_t size);
  [[nodiscard]] const ibv_mr& registration_of(std::uint64_t address) const;
  void release_oldest();
  void release_all();

 private:
  using Allowance = std::counting_semaphore<kMostLarge>;
  struct GiveBack {
    void operator()(Allowance* allowance) const noexcept { allowance->release(); }
  };
  using Share = std::unique_ptr<Allowance, GiveBack>;

  // Members die bottom-up, so the registration goes before what it uses.
  struct Segment {
    Share share;  // If it is large.
    rdma::Pages pages;
    Ring ring{pages.bytes().size()};
    rdma::Registration registration;
  };

  [[nodiscard]] bool is_large() const { return !segments_.empty() && segments_.front().share; }
  Expected<> add_segment(Share share);

  const rdma::Access access_;
  std::shared_ptr<rdma::ProtectionDomain> domain_;
  std::deque<Segment> segments_;
  std::deque<Segment*> taken_from_;  // Oldest first.
  bool may_grow_ = true;
};

}  // namespace verbena::tunnel
