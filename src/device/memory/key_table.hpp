#pragma once

#include <cstdint>
#include <memory>

#include "device/memory/grant.hpp"
#include "device/os/mapping.hpp"

namespace verbena::device {

// A copy of the table for peers that copy directly. It is kept current for as long as it lives.
struct KeyMirror {
  KeyMirror();
  PrivateFd file;
  SharedMapping mapping;
  // Random. A peer that finds it at this address has shown that it can read this very process.
  std::uint64_t identity;
};

// This process's memory keys. A forked child starts with its own copy.
//
// Changes take ForkLock::kKeys; lookups take no lock. A key's `reserve`, `grant`, `revoke` and
// `release` are for its owner to call, one at a time.
class KeyTable {
 public:
  static constexpr std::uint32_t kCapacity = KeyLevels::kSizes.back() / 2;

  struct alignas(64) Slot : GrantSlot {
    std::atomic<std::uint32_t> references;  // Copies under way in this process.
    std::uint32_t reserved_name;
  };

  static KeyTable& instance() {
    static KeyTable& table = *new KeyTable;
    return table;
  }

  // A new random key, which grants nothing yet.
  std::uint32_t reserve();
  // The key's low byte may differ from the one reserved.
  void grant(std::uint32_t key, const Grant& grant);
  // Once this returns, no write by the key lands and no read by it succeeds.
  void revoke(std::uint32_t key);
  void release(std::uint32_t key);

  [[nodiscard]] auto find(std::uint32_t key) { return table_->find(key); }

  // Whether it is among the latest that were. Takes the lock.
  [[nodiscard]] bool was_revoked(std::uint32_t key) const;

  std::shared_ptr<KeyMirror> mirror();

 private:
  KeyTable();
  void forget_parent();
  [[nodiscard]] std::optional<std::uint32_t> reserved_slot(std::uint32_t key) const;
  [[nodiscard]] std::uint32_t slots_in_use() const;

  GrantTable<Slot>* table_;
  std::array<std::uint32_t, KeyLevels::kSizes.size()> reserved_{};
  std::uint32_t serial_ = 0;
  std::array<std::uint32_t, 4096> revoked_{};
  std::uint32_t revocations_ = 0;
  std::weak_ptr<KeyMirror> mirror_;
};

}  // namespace verbena::device
