#pragma once

// What a memory key allows, in a table that is read without locks: by this process's threads, and,
// as a copy in shared memory, by peers that copy directly.

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>

#include <infiniband/verbs.h>

namespace verbena::device {

inline constexpr std::uint32_t kRemoteRights =
    IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
// Every region has this right, and no window.
inline constexpr std::uint32_t kLocalRead = 1U << 15;
inline constexpr std::uint32_t kLocalWrite = kLocalRead | IBV_ACCESS_LOCAL_WRITE;

// Who wants to do what.
struct Access {
  std::uint32_t domain = 0;
  std::uint32_t rights = 0;
  std::uint32_t queue_pair = 0;
};

struct Grant {
  std::uint64_t start = 0;    // The first address, as work requests name it.
  std::uint64_t address = 0;  // Where that is in the owner's memory.
  std::uint64_t length = 0;
  std::uint32_t domain = 0;
  std::uint32_t rights = 0;
  std::uint32_t queue_pair = 0;  // The only one that may use it; 0 for all of the domain.

  // Where `sge` is in the owner's memory, if the access is allowed.
  [[nodiscard]] std::optional<std::uint64_t> locate(std::uint64_t at, std::uint64_t size,
                                                    const Access& access) const {
    if (access.domain != domain || (access.rights & ~rights) != 0) return std::nullopt;
    if (queue_pair != 0 && queue_pair != access.queue_pair) return std::nullopt;
    if (at < start || size > length || at - start > length - size) return std::nullopt;
    return address + (at - start);
  }
};

// One writer at a time, any number of readers.
class GrantSlot {
 public:
  // A key in the low half and a serial number in the high half; zero while nothing is granted.
  using Stamp = std::uint64_t;

  [[nodiscard]] Stamp stamp() const { return stamp_.load(); }

  // Worth something only if the stamp is the same before and after.
  [[nodiscard]] Grant read() const {
    return {start_, address_, length_, domain_, rights_, queue_pair_};
  }

  void clear() { stamp_ = 0; }

  // The slot must be clear.
  void write(Stamp stamp, const Grant& grant) {
    start_ = grant.start;
    address_ = grant.address;
    length_ = grant.length;
    domain_ = grant.domain;
    rights_ = grant.rights;
    queue_pair_ = grant.queue_pair;
    stamp_ = stamp;
  }

 private:
  std::atomic<Stamp> stamp_;
  std::atomic<std::uint64_t> start_, address_, length_;
  std::atomic<std::uint32_t> domain_, rights_, queue_pair_;
};

// Keys are wholly random, yet a few of them touch only a few pages: a key's upper 24 bits pick one
// slot in each of several levels, and a larger level is used only once the smaller are half full.
struct KeyLevels {
  static constexpr std::array<std::uint32_t, 4> kSizes{1U << 8, 1U << 12, 1U << 16, 1U << 20};
  static constexpr std::array<std::uint32_t, 4> kStarts{0, kSizes[0], kSizes[0] + kSizes[1],
                                                        kSizes[0] + kSizes[1] + kSizes[2]};
  static constexpr std::uint32_t kSlots = kStarts.back() + kSizes.back();

  // The low byte is the program's to change, in a window's key.
  static constexpr std::uint32_t name_of(std::uint32_t key) { return key >> 8; }
  static constexpr std::uint32_t slot_of(std::uint32_t key, std::size_t level) {
    return kStarts[level] + (name_of(key) & (kSizes[level] - 1));
  }
};

template <class Slot>
struct GrantTable {
  struct Found {
    Slot* slot;
    GrantSlot::Stamp stamp;
    [[nodiscard]] bool still_holds() const { return slot->stamp() == stamp; }
  };

  [[nodiscard]] std::optional<Found> find(std::uint32_t key) {
    const std::size_t levels = std::min<std::size_t>(levels_in_use, KeyLevels::kSizes.size());
    for (std::size_t level = 0; level < levels; ++level) {
      Slot& slot = slots[KeyLevels::slot_of(key, level)];
      const GrantSlot::Stamp stamp = slot.stamp();
      if (stamp != 0 && static_cast<std::uint32_t>(stamp) == key) return Found{&slot, stamp};
    }
    return std::nullopt;
  }

  std::atomic<std::uint64_t> owner;  // A mirror's identity.
  std::atomic<std::uint32_t> levels_in_use;
  std::array<Slot, KeyLevels::kSlots> slots;
};

using SharedGrantTable = GrantTable<GrantSlot>;

}  // namespace verbena::device
