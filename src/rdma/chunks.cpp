#include "rdma/chunks.hpp"

#include <algorithm>

#include "base/try.hpp"

namespace verbena::rdma {
namespace {

// Pinning allocates all of a chunk for the sake of one page; otherwise size costs nothing.
constexpr std::size_t kPinnedChunk = 4 << 20;
constexpr std::size_t kUnpinnedChunk = 64 << 20;

}  // namespace

Chunks::Chunks(const Domain& domain, std::span<std::byte> memory, Access access)
    : domain_(domain),
      memory_(memory),
      access_(access),
      chunk_size_(domain.device().pins ? kPinnedChunk : kUnpinnedChunk) {}

std::span<std::byte> Chunks::around(const std::byte* address) const {
  // Chunks meet at aligned addresses, so that they never divide a page.
  const std::size_t into_chunk = reinterpret_cast<std::uintptr_t>(address) % chunk_size_;
  const auto offset = static_cast<std::size_t>(address - memory_.data());
  const std::size_t start = offset - std::min(offset, into_chunk);
  const std::size_t end = std::min(memory_.size(), offset + (chunk_size_ - into_chunk));
  return memory_.subspan(start, end - start);
}

const ibv_mr* Chunks::registration_at(const std::byte* address) {
  const std::span<std::byte> chunk = around(address);
  const std::scoped_lock lock(mutex_);
  const auto [entry, is_new] = registrations_.try_emplace(chunk.data());
  if (is_new) entry->second = domain_.register_memory(chunk, access_).value_or(nullptr);
  return entry->second.get();
}

Result<> Chunks::register_all() {
  const std::scoped_lock lock(mutex_);
  for (std::span<std::byte> rest = memory_; !rest.empty();) {
    const std::span<std::byte> chunk = around(rest.data());
    auto registration = VERBENA_TRY(domain_.register_memory(chunk, access_));
    registrations_[chunk.data()] = std::move(registration);
    rest = rest.subspan(chunk.size());
  }
  return {};
}

}  // namespace verbena::rdma
