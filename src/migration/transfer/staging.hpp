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
  static constexpr std::size_t kSlots = 8;
  static constexpr std::size_t kSmallSlot = 512 << 10;
  static_assert(kSmallSlot >= kMaxPageSize);

  // With less locked memory than `slot_size` needs, it makes do with small slots.
  static Expected<Staging> create(const rdma::ProtectionDomain& domain, std::size_t slot_size) {
    const auto create_buffer = [&](std::size_t size) {
      return rdma::Buffer::create(domain, kSlots * size, rdma::Access::kRemoteRead,
                                  memory::kHugePage);
    };
    Expected<rdma::Buffer> buffer = create_buffer(slot_size);
    if (!buffer && slot_size > kSmallSlot) buffer = create_buffer(kSmallSlot);
    if (!buffer) return tl::unexpected(buffer.error());
    rdma::Pages shadow = VERBENA_TRY(rdma::Pages::create(buffer->bytes().size()));
    return Staging(std::move(*buffer), std::move(shadow));
  }

  [[nodiscard]] std::uint32_t rkey() const { return buffer_.rkey(); }
  [[nodiscard]] bool has_slot() const { return !free_.empty(); }
  std::span<std::byte> take_slot() {
    const std::span<std::byte> slot = free_.back();
    free_.pop_back();
    return slot;
  }
  void give_back(std::span<std::byte> slot) { free_.push_back(slot); }

  // As much memory that no peer can read, for the plain bytes of a file until they are encoded.
  [[nodiscard]] std::span<std::byte> shadow_of(std::span<std::byte> part) const {
    return shadow_.bytes().subspan(part.data() - buffer_.bytes().data(), part.size());
  }

 private:
  Staging(rdma::Buffer buffer, rdma::Pages shadow)
      : buffer_(std::move(buffer)), shadow_(std::move(shadow)) {
    const std::size_t size = buffer_.bytes().size() / kSlots;
    for (std::size_t slot = 0; slot < kSlots; ++slot) {
      free_.push_back(buffer_.bytes().subspan(slot * size, size));
    }
  }

  rdma::Buffer buffer_;
  rdma::Pages shadow_;
  std::vector<std::span<std::byte>> free_;
};

}  // namespace verbena::migration
