#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>

#include "verbena/error.hpp"

namespace verbena::cli::demo {

// Private, zeroed memory, on huge pages where the kernel gives them.
class Memory {
 public:
  static Result<Memory> allocate(std::uint64_t size);

  Memory(Memory&& other) noexcept
      : mapping_(std::exchange(other.mapping_, {})), bytes_(other.bytes_) {}
  ~Memory();

  [[nodiscard]] std::span<std::byte> bytes() const { return bytes_; }

 private:
  Memory() = default;

  std::span<std::byte> mapping_;
  std::span<std::byte> bytes_;  // The aligned part of it.
};

// What this process and its children can use before the kernel kills one.
std::uint64_t available_memory();

}  // namespace verbena::cli::demo
