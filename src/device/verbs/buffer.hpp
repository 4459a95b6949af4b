#pragma once

#include <sys/mman.h>

#include "device/verbs/context.hpp"

namespace verbena::device {

// Memory from ibv_alloc_buf. It lasts until ibv_free_buf, whatever happens to its domain.
class Buffer final : public Object {
 public:
  static constexpr Kind kKind{"ibv_buf"};

  explicit Buffer(std::size_t size)
      : size_(size),
        memory_(mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) {
    require(memory_ != MAP_FAILED, errno, "cannot map a buffer of that size");
  }
  ~Buffer() override { munmap(memory_, size_); }

  Buffer* c() { return this; }  // To the program, an ibv_buf is opaque.
  [[nodiscard]] void* memory() const { return memory_; }

  void check_range(const void* address, std::size_t length) const {
    const auto offset =
        reinterpret_cast<std::uintptr_t>(address) - reinterpret_cast<std::uintptr_t>(memory_);
    require(offset <= size_ && length <= size_ - offset, EINVAL, "the range is not in the buffer");
  }

 private:
  const std::size_t size_;
  void* const memory_;
};

}  // namespace verbena::device
