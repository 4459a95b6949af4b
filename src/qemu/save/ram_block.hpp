#pragma once

#include <map>
#include <memory>

#include "memory/pages.hpp"
#include "qemu/format/stream.hpp"
#include "rdma/protection_domain.hpp"

namespace verbena::qemu {

// One RAM block of an arriving guest. QEMU writes into it unseen, and keeps every key to the end.
class RamBlock {
 public:
  static Expected<RamBlock> create(const rdma::ProtectionDomain& domain, std::uint64_t size);

  [[nodiscard]] std::span<std::byte> bytes() const { return memory_.bytes(); }
  [[nodiscard]] std::uint64_t address() const {
    return reinterpret_cast<std::uintptr_t>(bytes().data());
  }
  [[nodiscard]] std::uint64_t chunk_count() const { return (bytes().size() - 1) / kChunk + 1; }
  // If not, the chunk holds only zeros.
  [[nodiscard]] bool is_used(std::uint64_t chunk) const { return used_.contains({chunk, 1}); }

  // Ranges lie within the block. `grant` returns the key with which QEMU may write to the chunks.
  Expected<std::uint32_t> grant(memory::PageRun chunks);
  void revoke(std::uint64_t first_chunk) { grants_.erase(first_chunk); }
  std::span<std::byte> open_for_writing(memory::ByteRange range);
  void clear(memory::ByteRange range);

  // QEMU also writes zeros, into chunks that it has a key for. Between its windows this frees
  // them again, unless the device pins them. Returns the bytes that have newly arrived.
  std::uint64_t sweep();

 private:
  RamBlock(const rdma::ProtectionDomain& domain, rdma::Pages memory);
  [[nodiscard]] std::span<std::byte> part(memory::PageRun chunks) const;
  [[nodiscard]] bool is_resident(std::uint64_t chunk) const;
  void free_zeros(memory::PageRun chunks) const;

  const rdma::ProtectionDomain* domain_;
  rdma::Pages memory_;
  memory::PageSet used_;                                // In chunks.
  std::map<std::uint64_t, rdma::Registration> grants_;  // By their first chunk.
  std::vector<memory::PageRun> unswept_;                // Granted, and perhaps not yet written.
};

}  // namespace verbena::qemu
