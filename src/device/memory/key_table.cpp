#include "device/memory/key_table.hpp"

#include <sys/mman.h>

#include <algorithm>

#include "device/memory/direct_writers.hpp"
#include "device/os/errors.hpp"
#include "device/os/random.hpp"
#include "device/os/waiting.hpp"

namespace verbena::device {
namespace {

std::unique_lock<std::mutex> lock_keys() { return std::unique_lock(fork_lock(ForkLock::kKeys)); }

SharedGrantTable& table_of(const KeyMirror& mirror) {
  return *mirror.mapping.as<SharedGrantTable>();
}

}  // namespace

KeyMirror::KeyMirror()
    : file(make_sealed_file(sizeof(SharedGrantTable))),
      mapping(file.get(), sizeof(SharedGrantTable), PROT_READ | PROT_WRITE),
      identity(random_value<std::uint64_t>()) {
  table_of(*this).owner = identity;
}

// Zero pages are an empty table, and cost nothing until they are written.
KeyTable::KeyTable() {
  void* memory = mmap(nullptr, sizeof *table_, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require(memory != MAP_FAILED, ENOMEM, "cannot map the table of memory keys");
  madvise(memory, sizeof *table_, MADV_NOHUGEPAGE);
  table_ = static_cast<GrantTable<Slot>*>(memory);
  call_in_child([] { instance().forget_parent(); });
}

void KeyTable::forget_parent() {
  mirror_.reset();
  for (std::uint32_t i = 0; i < slots_in_use(); ++i) {
    if (table_->slots[i].references != 0) table_->slots[i].references = 0;
  }
}

std::uint32_t KeyTable::slots_in_use() const {
  const std::uint32_t levels = table_->levels_in_use;
  return levels == 0 ? 0 : KeyLevels::kStarts[levels - 1] + KeyLevels::kSizes[levels - 1];
}

std::optional<std::uint32_t> KeyTable::reserved_slot(std::uint32_t key) const {
  for (std::size_t level = 0; level < table_->levels_in_use; ++level) {
    const std::uint32_t slot = KeyLevels::slot_of(key, level);
    if (table_->slots[slot].reserved_name == KeyLevels::name_of(key)) return slot;
  }
  return std::nullopt;
}

std::uint32_t KeyTable::reserve() {
  const auto lock = lock_keys();
  std::uint32_t level = 0;
  while (reserved_[level] == KeyLevels::kSizes[level] / 2) {
    require(++level < reserved_.size(), ENOMEM, "too many memory keys");
  }
  table_->levels_in_use = std::max(table_->levels_in_use.load(), level + 1);
  for (;;) {
    const auto key = random_value<std::uint32_t>();
    Slot& slot = table_->slots[KeyLevels::slot_of(key, level)];
    if (KeyLevels::name_of(key) == 0 || slot.reserved_name != 0 || reserved_slot(key)) continue;
    slot.reserved_name = KeyLevels::name_of(key);
    ++reserved_[level];
    return key;
  }
}

void KeyTable::grant(std::uint32_t key, const Grant& grant) {
  const auto lock = lock_keys();
  const std::uint32_t slot = *reserved_slot(key);
  const GrantSlot::Stamp stamp = GrantSlot::Stamp{++serial_} << 32 | key;
  table_->slots[slot].write(stamp, grant);
  if (const auto mirror = mirror_.lock()) {
    table_of(*mirror).levels_in_use = table_->levels_in_use.load();
    table_of(*mirror).slots[slot].write(stamp, grant);
  }
}

void KeyTable::revoke(std::uint32_t key) {
  auto lock = lock_keys();
  const std::uint32_t index = *reserved_slot(key);
  Slot& slot = table_->slots[index];
  if (slot.stamp() == 0) return;
  const Grant revoked = slot.read();
  revoked_[revocations_++ % revoked_.size()] = static_cast<std::uint32_t>(slot.stamp());
  slot.clear();
  if (const auto mirror = mirror_.lock()) table_of(*mirror).slots[index].clear();
  lock.unlock();

  wait_until([&slot] { return slot.references == 0; });
  if ((revoked.rights & IBV_ACCESS_REMOTE_WRITE) != 0) {
    per_process<DirectWriters>().cancel_writes({revoked.address, revoked.length});
  }
}

void KeyTable::release(std::uint32_t key) {
  revoke(key);
  const auto lock = lock_keys();
  const std::uint32_t slot = *reserved_slot(key);
  table_->slots[slot].reserved_name = 0;
  std::size_t level = 0;
  while (KeyLevels::slot_of(key, level) != slot) ++level;
  --reserved_[level];
}

bool KeyTable::was_revoked(std::uint32_t key) const {
  const auto lock = lock_keys();
  return key != 0 && std::ranges::count(revoked_, key) != 0;
}

std::shared_ptr<KeyMirror> KeyTable::mirror() {
  const auto lock = lock_keys();
  if (auto existing = mirror_.lock()) return existing;
  auto mirror = std::make_shared<KeyMirror>();
  SharedGrantTable& copy = table_of(*mirror);
  copy.levels_in_use = table_->levels_in_use.load();
  for (std::uint32_t i = 0; i < slots_in_use(); ++i) {
    const Slot& slot = table_->slots[i];
    if (slot.stamp() != 0) copy.slots[i].write(slot.stamp(), slot.read());
  }
  mirror_ = mirror;
  return mirror;
}

}  // namespace verbena::device
