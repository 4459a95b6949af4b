#include "cli/demo/memory.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <fstream>
#include <limits>

#include <fmt/format.h>

#include "base/system_error.hpp"
#include "base/text.hpp"
#include "memory/pages.hpp"

namespace verbena::cli::demo {

Result<Memory> Memory::allocate(std::uint64_t size) {
  using memory::kHugePage;
  const std::size_t padded = size + kHugePage;
  void* start = mmap(nullptr, padded, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) {
    const std::string cause = error_text();
    return fail(ErrorCode::kSystem, fmt::format("cannot allocate {}: {}, or give a smaller size",
                                                size_text(size), cause));
  }
  madvise(start, padded, MADV_HUGEPAGE);
  Memory memory;
  memory.mapping_ = {static_cast<std::byte*>(start), padded};
  memory.bytes_ =
      memory.mapping_.subspan(-reinterpret_cast<std::uintptr_t>(start) % kHugePage, size);
  return memory;
}

Memory::~Memory() {
  if (!mapping_.empty()) munmap(mapping_.data(), mapping_.size());
}

std::uint64_t available_memory() {
  std::uint64_t available = std::numeric_limits<std::uint64_t>::max();
  std::ifstream memory_info("/proc/meminfo");
  for (std::string word; memory_info >> word;) {
    if (std::uint64_t kib = 0; word == "MemAvailable:" && memory_info >> kib) available = kib << 10;
  }
  // A container sees its own limit here.
  if (std::uint64_t limit = 0; std::ifstream("/sys/fs/cgroup/memory.max") >> limit) {
    available = std::min(available, limit);
  }
  return available;
}

}  // namespace verbena::cli::demo
