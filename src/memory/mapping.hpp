#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "verbena/error.hpp"

namespace verbena::memory {

// What lies behind some memory, as far as it decides how holes and discards are found.
enum class Backing {
  kAnonymous,     // Private, in ordinary or transparent huge pages.
  kPrivateHuge,   // Private and anonymous, in hugetlb pages.
  kSharedMemory,  // Shared: anonymous, a memfd, or a file on tmpfs.
  kSharedFile,    // Shared: any other file.
  kOther,         // A file mapped privately, or a mixture.
};

struct Mapping {
  Backing backing = Backing::kOther;
  std::size_t granule = 0;  // The largest page size in it, which is the unit of protection.
  bool readable = true;
  bool writable = true;
};

// This process's mappings, as they were when it was made. Without /proc all memory is kOther.
class AddressSpace {
 public:
  AddressSpace();

  // Fails if some of `memory` is not mapped.
  [[nodiscard]] Result<Mapping> describe(std::span<const std::byte> memory);

 private:
  struct Area {
    std::uintptr_t start = 0;
    std::uintptr_t end = 0;
    Mapping mapping;
  };
  void read(const char* file);

  std::vector<Area> areas_;  // In order of address.
  bool knows_page_sizes_ = false;
};

}  // namespace verbena::memory
