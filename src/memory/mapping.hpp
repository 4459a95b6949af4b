#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "errors/failure.hpp"

namespace verbena::memory {

// What lies behind some memory, as far as it decides how holes and discards are found.
enum class Backing {
  kAnonymous,     // Private, in ordinary or transparent huge pages.
  kPrivateHuge,   // Private and anonymous, in hugetlb pages.
  kSharedMemory,  // Shared: anonymous, a memfd, or a file on tmpfs.
  kSharedFile,    // Shared: any other file.
  kOther,         // A file mapped privately, or a mixture.
};

// Whether transparent huge pages are used, by the application's advice or the system's default.
enum class HugePageUse { kNotAsked, kWanted, kRefused };

struct Mapping {
  Backing backing = Backing::kOther;
  std::size_t granule = 0;  // The largest page size in it, which is the unit of protection.
  bool readable = true;
  bool writable = true;
  HugePageUse huge_pages = HugePageUse::kNotAsked;  // Only after `read_details`.

  [[nodiscard]] bool is_shared() const {
    return backing == Backing::kSharedMemory || backing == Backing::kSharedFile;
  }
};

// This process's mappings, as they were when it was made. Without /proc all memory is kOther.
class AddressSpace {
 public:
  static Expected<AddressSpace> read();
  // Adds what only smaps has. That walks every page table, so it is read only when needed.
  Expected<> read_details();

  // Fails if some of `memory` is not mapped.
  [[nodiscard]] Expected<Mapping> describe(std::span<const std::byte> memory);

 private:
  struct Area {
    std::uintptr_t start = 0;
    std::uintptr_t end = 0;
    Mapping mapping;
  };
  AddressSpace() = default;
  Expected<> parse(const char* file);

  std::vector<Area> areas_;  // In order of address.
  bool has_details_ = false;
};

}  // namespace verbena::memory
