#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "device/memory/key_table.hpp"
#include "device/memory/pieces.hpp"

namespace verbena::device {

inline constexpr std::uint32_t kMaxExtents = 32;  // In one work request.
using Extents = std::span<const ibv_sge>;

inline std::uint64_t size_of(Extents extents) {
  std::uint64_t size = 0;
  for (const ibv_sge& extent : extents) size += extent.length;
  return size;
}

// Calls `visit(extent, bytes skipped, bytes taken)` for each extent that holds some of the `size`
// bytes from `offset` on, for as long as it returns true.
bool for_each_part(Extents extents, std::uint64_t offset, std::uint64_t size, auto visit) {
  for (const ibv_sge& extent : extents) {
    const std::uint64_t skipped = std::min<std::uint64_t>(offset, extent.length);
    const std::uint64_t taken = std::min(size, extent.length - skipped);
    offset -= skipped;
    size -= taken;
    if (taken != 0 && !visit(extent, skipped, taken)) return false;
  }
  return true;
}

// Registered memory that stays registered while this lives. Hold it for one copy only, and take no
// lock meanwhile that a thread revoking a key could hold.
class Pinned {
 public:
  static constexpr std::size_t kCapacity = 4 * kMaxExtents;

  Pinned() = default;
  Pinned(const Pinned&) = delete;
  Pinned& operator=(const Pinned&) = delete;
  ~Pinned() { truncate(0); }

  // Adds `size` bytes of the extents, from `offset` on. Adds nothing unless their keys allow it.
  [[nodiscard]] bool add(Extents extents, const Access& access, std::uint64_t offset = 0,
                         std::uint64_t size = UINT64_MAX) {
    const std::size_t before = count_;
    const bool allowed =
        for_each_part(extents, offset, size, [&](const ibv_sge& extent, auto skipped, auto taken) {
          return add_one(extent, skipped, taken, access);
        });
    if (!allowed) truncate(before);
    return allowed;
  }

  // Adds memory that is the device's own.
  void add_unregistered(void* address, std::size_t size) {
    slots_[count_] = nullptr;
    pieces_[count_++] = {address, size};
  }

  [[nodiscard]] Pieces pieces() const { return {pieces_.data(), count_}; }
  [[nodiscard]] std::size_t room() const { return kCapacity - count_; }

  void truncate(std::size_t count) {
    for (; count_ > count; --count_) {
      if (slots_[count_ - 1] != nullptr) --slots_[count_ - 1]->pins;
    }
  }

 private:
  bool add_one(const ibv_sge& extent, std::uint64_t skipped, std::size_t size,
               const Access& access) {
    const auto found = KeyTable::instance().find(extent.lkey);
    if (!found) return false;
    ++found->slot->pins;
    const auto address = found->slot->read().locate(extent.addr, extent.length, access);
    slots_[count_] = found->slot;
    pieces_[count_++] = {reinterpret_cast<void*>(address.value_or(0) + skipped), size};
    return address && found->still_holds();
  }

  std::size_t count_ = 0;
  std::array<iovec, kCapacity> pieces_;
  std::array<KeyTable::Slot*, kCapacity> slots_;
};

// Whether the keys allow it at this moment.
inline bool is_allowed(Extents extents, const Access& access, std::uint64_t size = UINT64_MAX) {
  return for_each_part(extents, 0, size, [&access](const ibv_sge& extent, auto, auto) {
    const auto found = KeyTable::instance().find(extent.lkey);
    return found && found->slot->read().locate(extent.addr, extent.length, access) &&
           found->still_holds();
  });
}

}  // namespace verbena::device
