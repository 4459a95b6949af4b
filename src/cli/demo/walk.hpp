#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <numeric>

namespace verbena::cli::demo {

constexpr std::size_t kWriters = 2;

// How many pages each writer has rewritten. With the seed, it implies every byte of the memory.
using Steps = std::array<std::uint64_t, kWriters>;

// The pages that one writer rewrites, one in each step, in a scattered order that repeats.
class Walk {
 public:
  Walk(std::size_t writer, std::uint64_t dirty_pages)
      : first_(boundary(writer, dirty_pages)), length_(boundary(writer + 1, dirty_pages) - first_) {
    while (length_ > 0 && std::gcd(stride_, length_) != 1) ++stride_;
  }

  [[nodiscard]] std::uint64_t length() const { return length_; }
  [[nodiscard]] std::uint64_t page_at(std::uint64_t step) const {
    return first_ + step % length_ * stride_ % length_;
  }
  // How often the first `steps` steps rewrite the page of step number `step`.
  [[nodiscard]] std::uint64_t generation_at(std::uint64_t step, std::uint64_t steps) const {
    return steps / length_ + (step % length_ < steps % length_ ? 1 : 0);
  }

 private:
  static std::uint64_t boundary(std::size_t writer, std::uint64_t dirty_pages) {
    return (dirty_pages * writer + kWriters - 1) / kWriters;
  }

  std::uint64_t first_;
  std::uint64_t length_;
  std::uint64_t stride_ = 1'000'003;
};

}  // namespace verbena::cli::demo
