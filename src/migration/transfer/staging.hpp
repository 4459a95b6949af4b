#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "base/try.hpp"
#include "memory/pages.hpp"
#include "migration/protocol/messages.hpp"
#include "rdma/protection_domain.hpp"

namespace verbena::migration {

// The source's slots, from which the destination reads the pages that it may not read where they
// lie. An offer holds one at most.
class Staging {
 public:
  static constexpr std::size_t kFirstSlots = 8;
  static constexpr std::size_t kSmallSlot = 512 << 10;
  static_assert(kSmallSlot >= kMaxPageSize);

  struct Slot {
    std::span<std::byte> bytes;
    // As much memory that no peer can read, for plain bytes until they are encoded.
    std::span<std::byte> shadow;
    std::uint32_t lkey = 0;
    std::uint32_t rkey = 0;
  };

  // With less locked memory than `slot_size` needs, it makes do with small slots.
  static Expected<Staging> create(const rdma::ProtectionDomain& domain, std::size_t slot_size) {
    Staging staging(domain, slot_size);
    Expected<> added = staging.add(kFirstSlots);
    if (!added && std::exchange(staging.slot_size_, kSmallSlot) > kSmallSlot) {
      added = staging.add(kFirstSlots);
    }
    VERBENA_TRY(added);
    return staging;
  }

  // Adds slots, as far as it may and can, until they hold so many bytes.
  void grow_to(std::uint64_t size) {
    if (size <= count_ * slot_size_) return;
    if (!most_) {
      const std::uint64_t room = kFirstSlots * slot_size_ + domain_->room_to_grow();
      most_ = std::min(std::min(room, kMostBytes) / slot_size_, kMaxOffersInFlight);
    }
    while (count_ < *most_ && count_ * slot_size_ < size) {
      if (!add(memory::kHugePage / slot_size_)) most_ = count_;
    }
  }

  [[nodiscard]] std::size_t count() const { return count_; }
  [[nodiscard]] bool has_slot() const { return !free_.empty(); }
  Slot take_slot() {
    const Slot slot = free_.back();
    free_.pop_back();
    return slot;
  }
  void give_back(const Slot& slot) { free_.push_back(slot); }

 private:
  static constexpr std::uint64_t kMostBytes = 24 << 20;  // And as much again of shadows.

  Staging(const rdma::ProtectionDomain& domain, std::size_t slot_size)
      : domain_(&domain), slot_size_(slot_size) {}

  Expected<> add(std::size_t slots) {
    const std::size_t size = slots * slot_size_;
    rdma::Buffer made = VERBENA_TRY(
        rdma::Buffer::create(*domain_, size, rdma::Access::kRemoteRead, memory::kHugePage));
    const rdma::Pages& shadow = shadows_.emplace_back(VERBENA_TRY(rdma::Pages::create(size)));
    const rdma::Buffer& buffer = buffers_.emplace_back(std::move(made));
    for (std::size_t at = 0; at < size; at += slot_size_, ++count_) {
      free_.insert(free_.begin(),
                   {buffer.bytes().subspan(at, slot_size_), shadow.bytes().subspan(at, slot_size_),
                    buffer.lkey(), buffer.rkey()});
    }
    return {};
  }

  const rdma::ProtectionDomain* domain_;
  std::size_t slot_size_;
  std::size_t count_ = 0;
  std::optional<std::size_t> most_;
  std::vector<rdma::Buffer> buffers_;
  std::vector<rdma::Pages> shadows_;
  std::vector<Slot> free_;  // The last is the warmest.
};

}  // namespace verbena::migration
