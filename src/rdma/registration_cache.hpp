#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <span>
#include <unordered_map>

#include "rdma/protection_domain.hpp"

namespace verbena::rdma {

// The registrations of the application's memory, made a chunk at a time within a budget. To stay
// within it, those that were used least recently are given up. Any thread may use it.
class RegistrationCache {
 public:
  // A registration is never given up while a lease on it exists. It must end before the domain.
  using Lease = std::shared_ptr<const ibv_mr>;

  RegistrationCache(const ProtectionDomain& domain, Access access);

  // The chunk of `memory` in which its byte number `offset` lies.
  [[nodiscard]] std::span<std::byte> around(std::span<std::byte> memory, std::size_t offset) const;

  // These give null if the device or the budget does not allow it; the caller then copies.
  // `use` is how many of the chunk's bytes are about to move: a few are not worth pinning it for.
  Lease lease(std::span<std::byte> chunk, std::size_t use);
  // A lease to the end. Half of the budget is for these.
  const ibv_mr* keep(std::span<std::byte> chunk);

  // Lifts the budget.
  Expected<> register_all(std::span<std::byte> memory);

 private:
  struct Entry {
    std::span<std::byte> chunk;
    Lease registration;  // Null for memory that the device cannot take.
    bool is_kept = false;
  };
  using Entries = std::list<Entry>;

  // These need `mutex_`.
  Entry* find(std::span<std::byte> chunk);
  Entry* add(std::span<std::byte> chunk);
  Entry& insert(std::span<std::byte> chunk, Lease registration);
  bool make_room(std::size_t size);

  const ProtectionDomain& domain_;
  const Access access_;

  std::mutex mutex_;  // Guards all but `chunk_size_`, which never changes.
  std::uint64_t budget_;
  const std::size_t chunk_size_;
  std::uint64_t registered_ = 0;
  std::uint64_t kept_ = 0;
  Entries by_last_use_;  // The latest last.
  std::unordered_map<const std::byte*, Entries::iterator> by_address_;
};

}  // namespace verbena::rdma
