#pragma once

#include <sanitizer/asan_interface.h>

#include "device/node.hpp"
#include "fuzz/target.hpp"

namespace verbena::fuzz {

// Areas with guards around them. The guards hold a secret that is new in each run, so that no input
// can come to contain it, and AddressSanitizer sees even one byte of them being read.
class GuardedMemory {
 public:
  static constexpr std::size_t kAreas = 4;
  static constexpr std::size_t kAreaSize = 20'000;  // More than a short request carries.
  static constexpr std::size_t kGuardSize = 1'000;

  GuardedMemory() {
    for (std::size_t guard = 0; guard <= kAreas; ++guard) {
      ASAN_POISON_MEMORY_REGION(area(guard) - kGuardSize, kGuardSize);
    }
  }
  GuardedMemory(const GuardedMemory&) = delete;
  GuardedMemory& operator=(const GuardedMemory&) = delete;
  ~GuardedMemory() {
    ASAN_UNPOISON_MEMORY_REGION(all().data(), all().size());
    for (std::size_t guard = 0; guard <= kAreas; ++guard) {
      require(is_secret({area(guard) - kGuardSize, kGuardSize}), "no guard is written");
    }
  }

  std::span<std::byte> all() { return std::as_writable_bytes(std::span(words_)); }
  std::byte* area(std::size_t index) {
    return all().data() + kGuardSize + index * (kAreaSize + kGuardSize);
  }
  std::uint64_t address(std::size_t index) { return reinterpret_cast<std::uintptr_t>(area(index)); }

  // An area holds the secret too, until this.
  void make_public(std::size_t index) { std::memset(area(index), 0, kAreaSize); }

  [[nodiscard]] bool is_secret(View bytes) const {
    return std::memcmp(bytes.data(), &secret_, sizeof secret_) == 0 && is_uniform(bytes);
  }
  [[nodiscard]] static bool is_uniform(View bytes) {
    return std::memcmp(bytes.data(), bytes.data() + 8, bytes.size() - 8) == 0;
  }
  [[nodiscard]] bool shows_in(View bytes) const {
    return !bytes.empty() &&
           memmem(bytes.data(), bytes.size(), &secret_, sizeof secret_) != nullptr;
  }

 private:
  const std::uint64_t secret_ = std::random_device()() * 0x9e3779b97f4a7c15;
  std::vector<std::uint64_t> words_ =
      std::vector<std::uint64_t>((kAreas * (kAreaSize + kGuardSize) + kGuardSize) / 8, secret_);
};

}  // namespace verbena::fuzz
