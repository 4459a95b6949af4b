#pragma once

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <span>
#include <unordered_map>

#include "rdma/domain.hpp"

namespace verbena::rdma {

// The registrations of one stretch of the application's memory, made a chunk at a time and kept
// to the end. Any thread may use it.
class Chunks {
 public:
  Chunks(const Domain& domain, std::span<std::byte> memory, Access access);

  // The chunk in which a byte of the memory lies.
  [[nodiscard]] std::span<std::byte> around(const std::byte* address) const;
  // Registers that chunk if need be. Null if the device refuses it; it is not asked twice.
  const ibv_mr* registration_at(const std::byte* address);
  Result<> register_all();

 private:
  const Domain& domain_;
  const std::span<std::byte> memory_;
  const Access access_;
  const std::size_t chunk_size_;

  std::mutex mutex_;
  std::unordered_map<const std::byte*, Owned<ibv_mr>> registrations_;  // Guarded by `mutex_`.
};

}  // namespace verbena::rdma
