#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "device/memory/key_table.hpp"
#include "device/memory/pieces.hpp"

namespace verbena::device {

inline constexpr std::uint32_t kMaxSge = 32;  // In one work request.
using SgeList = std::span<const ibv_sge>;

inline std::uint64_t size_of(SgeList sges) {
  std::uint64_t size = 0;
  for (const ibv_sge& sge : sges) size += sge.length;
  return size;
}

// Calls `visit(sge, bytes skipped, bytes taken)` for each SGE that holds some of the `size`
// bytes from `offset` on, for as long as it returns true.
bool for_each_part(SgeList sges, std::uint64_t offset, std::uint64_t size, auto visit) {
  for (const ibv_sge& sge : sges) {
    const std::uint64_t skipped = std::min<std::uint64_t>(offset, sge.length);
    const std::uint64_t taken = std::min(size, sge.length - skipped);
    offset -= skipped;
    size -= taken;
    if (taken != 0 && !visit(sge, skipped, taken)) return false;
  }
  return true;
}

// Registered memory that stays registered while this lives. Hold it for one copy only, and take no
// lock meanwhile that a thread revoking a key could hold.
class KeyRefs {
 public:
  static constexpr std::size_t kCapacity = 4 * kMaxSge;

  KeyRefs() = default;
  KeyRefs(const KeyRefs&) = delete;
  KeyRefs& operator=(const KeyRefs&) = delete;
  ~KeyRefs() { truncate(0); }

  // Adds `size` bytes of the SGEs, from `offset` on. Adds nothing unless their keys allow it.
  [[nodiscard]] bool add(SgeList sges, const Access& access, std::uint64_t offset = 0,
                         std::uint64_t size = UINT64_MAX) {
    const std::size_t before = count_;
    const bool allowed =
        for_each_part(sges, offset, size, [&](const ibv_sge& sge, auto skipped, auto taken) {
          return add_one(sge, skipped, taken, access);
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
      if (slots_[count_ - 1] != nullptr) --slots_[count_ - 1]->references;
    }
  }

 private:
  bool add_one(const ibv_sge& sge, std::uint64_t skipped, std::size_t size, const Access& access) {
    const auto found = KeyTable::instance().find(sge.lkey);
    if (!found) return false;
    ++found->slot->references;
    const auto address = found->slot->read().locate(sge.addr, sge.length, access);
    slots_[count_] = found->slot;
    pieces_[count_++] = {reinterpret_cast<void*>(address.value_or(0) + skipped), size};
    return address && found->still_holds();
  }

  std::size_t count_ = 0;
  std::array<iovec, kCapacity> pieces_;
  std::array<KeyTable::Slot*, kCapacity> slots_;
};

// Whether the keys allow it at this moment.
inline bool is_allowed(SgeList sges, const Access& access, std::uint64_t size = UINT64_MAX) {
  return for_each_part(sges, 0, size, [&access](const ibv_sge& sge, auto, auto) {
    const auto found = KeyTable::instance().find(sge.lkey);
    return found && found->slot->read().locate(sge.addr, sge.length, access) &&
           found->still_holds();
  });
}

}  // namespace verbena::device
