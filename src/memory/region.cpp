#include "memory/region.hpp"

#include <cstring>

#include "memory/file.hpp"
#include "memory/zero.hpp"

namespace verbena::memory {

Result<> Region::read(std::uint64_t offset, std::span<std::byte> bytes) const {
  if (is_file()) return named(file::read(file, offset, bytes));
  std::memcpy(bytes.data(), &memory[offset], bytes.size());
  return {};
}

Result<> Region::write(std::uint64_t offset, std::span<const std::byte> bytes) const {
  if (is_file()) return named(file::write(file, offset, bytes));
  std::memcpy(&memory[offset], bytes.data(), bytes.size());
  return {};
}

// Memory is not discarded: an adapter would go on writing to the pages that it had pinned.
Result<> Region::clear(PageRun pages) const {
  if (is_file()) return named(file::clear(file, grid.bytes_of(pages)));
  for (std::uint64_t page = pages.first; page < pages.end(); ++page) {
    const std::span<std::byte> bytes = bytes_of({page, 1});
    if (!is_zero(bytes)) std::memset(bytes.data(), 0, bytes.size());
  }
  return {};
}

}  // namespace verbena::memory
