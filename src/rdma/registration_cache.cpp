#include "rdma/registration_cache.hpp"

#include <algorithm>
#include <bit>

#include "base/try.hpp"

namespace verbena::rdma {
namespace {

constexpr std::uint64_t kNoBudget = UINT64_MAX;
constexpr std::uint64_t kPinnedBudget = 1 << 30;
// Pinning allocates all of a chunk for the sake of one page; otherwise size costs nothing.
constexpr std::uint64_t kSmallestChunk = 256 << 10;
constexpr std::uint64_t kPinnedChunk = 4 << 20;
constexpr std::uint64_t kUnpinnedChunk = 64 << 20;

// The rest of a limit is for the engine's buffers and queues, and for the application.
std::uint64_t budget_for(const ProtectionDomain& domain) {
  if (const auto limit = domain.enforced_limit_below(kPinnedBudget)) return *limit / 4;
  return domain.device().pins ? kPinnedBudget : kNoBudget;
}

std::size_t chunk_size_for(std::uint64_t budget) {
  if (budget == kNoBudget) return kUnpinnedChunk;
  return std::clamp(std::bit_floor(budget / 8), kSmallestChunk, kPinnedChunk);
}

}  // namespace

RegistrationCache::RegistrationCache(const ProtectionDomain& domain, Access access)
    : domain_(domain),
      access_(access),
      budget_(budget_for(domain)),
      chunk_size_(chunk_size_for(budget_)) {}

std::span<std::byte> RegistrationCache::around(std::span<std::byte> memory,
                                               std::size_t offset) const {
  // Chunks meet at aligned addresses, so that they never divide a page.
  const std::size_t into_chunk = reinterpret_cast<std::uintptr_t>(&memory[offset]) % chunk_size_;
  const std::size_t start = offset - std::min(offset, into_chunk);
  const std::size_t end = std::min(memory.size(), offset + (chunk_size_ - into_chunk));
  return memory.subspan(start, end - start);
}

RegistrationCache::Lease RegistrationCache::lease(std::span<std::byte> chunk, std::size_t use) {
  const std::scoped_lock lock(mutex_);
  const Entry* entry = find(chunk);
  // Where pages land, pinning allocates the rest of the chunk too. A short chunk at a region's edge
  // needs as much as any other, or else the region's address would decide which holes are filled.
  const std::size_t least_use =
      access_ == Access::kLocal ? std::min(chunk.size(), chunk_size_ / 2) : chunk.size() / 16;
  if (entry == nullptr && (!domain_.device().pins || use >= least_use)) entry = add(chunk);
  return entry != nullptr ? entry->registration : nullptr;
}

const ibv_mr* RegistrationCache::keep(std::span<std::byte> chunk) {
  const std::scoped_lock lock(mutex_);
  Entry* entry = find(chunk);
  if (entry != nullptr && entry->is_kept) return entry->registration.get();
  if (kept_ + chunk.size() > budget_ / 2) return nullptr;
  if (entry == nullptr) entry = add(chunk);
  if (entry == nullptr || !entry->registration) return nullptr;
  entry->is_kept = true;
  kept_ += chunk.size();
  return entry->registration.get();
}

Expected<> RegistrationCache::register_all(std::span<std::byte> memory) {
  const std::scoped_lock lock(mutex_);
  budget_ = kNoBudget;
  for (std::size_t offset = 0; offset < memory.size();) {
    const std::span<std::byte> chunk = around(memory, offset);
    if (find(chunk) == nullptr) insert(chunk, VERBENA_TRY(domain_.register_memory(chunk, access_)));
    offset += chunk.size();
  }
  return {};
}

RegistrationCache::Entry* RegistrationCache::find(std::span<std::byte> chunk) {
  const auto found = by_address_.find(chunk.data());
  if (found == by_address_.end()) return nullptr;
  by_last_use_.splice(by_last_use_.end(), by_last_use_, found->second);
  return &*found->second;
}

RegistrationCache::Entry* RegistrationCache::add(std::span<std::byte> chunk) {
  if (!make_room(chunk.size())) return nullptr;
  Expected<Registration> registration = domain_.register_memory(chunk, access_);
  if (registration) return &insert(chunk, std::move(*registration));
  if (registration.error().code == ErrorCode::kUnsupported) return &insert(chunk, nullptr);
  // There is less room than the limit promised: others in this process pin memory too.
  budget_ = registered_;
  return nullptr;
}

// A refusal counts as a registration, so that those are forgotten in time too.
RegistrationCache::Entry& RegistrationCache::insert(std::span<std::byte> chunk,
                                                    Lease registration) {
  by_last_use_.push_back({chunk, std::move(registration)});
  by_address_[chunk.data()] = std::prev(by_last_use_.end());
  registered_ += chunk.size();
  return by_last_use_.back();
}

// Leases are begun only under the lock, so an entry that has none stays so meanwhile.
bool RegistrationCache::make_room(std::size_t size) {
  for (auto entry = by_last_use_.begin();
       registered_ + size > budget_ && entry != by_last_use_.end();) {
    if (entry->is_kept || entry->registration.use_count() > 1) {
      ++entry;
      continue;
    }
    registered_ -= entry->chunk.size();
    by_address_.erase(entry->chunk.data());
    entry = by_last_use_.erase(entry);
  }
  return registered_ + size <= budget_;
}

}  // namespace verbena::rdma
