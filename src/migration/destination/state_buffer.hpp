#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstddef>
#include <span>

#include "base/try.hpp"
#include "rdma/handle.hpp"

namespace verbena::migration {

// Gathers the workload's state. If its size is not told in advance, it grows by moving its pages,
// where a vector would hold the bytes twice while it copies them.
class StateBuffer {
 public:
  StateBuffer() = default;
  StateBuffer(const StateBuffer&) = delete;
  StateBuffer& operator=(const StateBuffer&) = delete;
  ~StateBuffer() {
    if (!mapping_.empty()) munmap(mapping_.data(), mapping_.size());
  }

  [[nodiscard]] std::span<const std::byte> bytes() const { return mapping_.first(size_); }

  // Instead of `append`: makes all its memory at once, for the caller to fill.
  Expected<std::span<std::byte>> allocate(std::size_t size) {
    VERBENA_TRY(grow_to(size));
    madvise(mapping_.data(), size, MADV_HUGEPAGE);
    size_ = size;
    return mapping_;
  }

  Expected<> append(std::span<const std::byte> more) {
    if (const std::size_t needed = size_ + more.size(); needed > mapping_.size()) {
      VERBENA_TRY(grow_to(needed + std::min(needed, kLargestStep)));
    }
    std::ranges::copy(more, mapping_.subspan(size_).begin());
    size_ += more.size();
    return {};
  }

 private:
  static constexpr std::size_t kLargestStep = 16 << 20;

  Expected<> grow_to(std::size_t capacity) {
    void* grown =
        mapping_.empty()
            ? mmap(nullptr, capacity, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
            : mremap(mapping_.data(), mapping_.size(), capacity, MREMAP_MAYMOVE);
    if (grown == MAP_FAILED) return rdma::cannot("hold the state");
    mapping_ = {static_cast<std::byte*>(grown), capacity};
    return {};
  }

  std::span<std::byte> mapping_;
  std::size_t size_ = 0;
};

}  // namespace verbena::migration
