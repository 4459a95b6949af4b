#include "memory/region.hpp"

#include <sys/mman.h>

#include <cstring>

#include "base/system_error.hpp"
#include "memory/file.hpp"
#include "memory/zero.hpp"

namespace verbena::memory {

Expected<> Region::write(std::uint64_t offset, std::span<const std::byte> bytes) const {
  if (is_file()) return named(file::write(file, offset, bytes));
  std::memcpy(&memory[offset], bytes.data(), bytes.size());
  return {};
}

// Memory is not discarded: an adapter would go on writing to the pages that it had pinned.
Expected<> Region::clear(PageRun pages) const {
  if (is_file()) return named(file::clear(file, grid.bytes_of(pages)));
  for (std::uint64_t page = pages.first; page < pages.end(); ++page) {
    const std::span<std::byte> bytes = bytes_of({page, 1});
    if (!is_zero(bytes)) std::memset(bytes.data(), 0, bytes.size());
  }
  return {};
}

Expected<> Region::check_whole_pages() const {
  if (grid.size == 0) return {};
  if (is_file()) return fail(ErrorCode::kUnsupported, label + " is a file at rest; use precopy");
  if ((reinterpret_cast<std::uintptr_t>(memory.data()) | memory.size()) % mapping.granule != 0) {
    return fail(ErrorCode::kUnsupported,
                label + " does not start and end at page boundaries; align it, or use precopy");
  }
  return {};
}

Expected<> Region::drop(PageRun pages) const {
  const bool is_private =
      mapping.backing == Backing::kAnonymous || mapping.backing == Backing::kPrivateHuge;
  const std::span<std::byte> bytes = bytes_of(pages);
  if (madvise(bytes.data(), bytes.size(), is_private ? MADV_DONTNEED : MADV_REMOVE) == 0) return {};
  return fail(ErrorCode::kUnsupported,
              label + " cannot be emptied (" + error_text() + "); do not lock it in memory");
}

}  // namespace verbena::memory
