#include "memory/madvise_calls.hpp"

#include <sys/mman.h>
#include <sys/syscall.h>

#include <array>
#include <cinttypes>
#include <filesystem>

#include "base/try.hpp"
#include "memory/kernel.hpp"
#include "memory/pages.hpp"
#include "memory/proc.hpp"

namespace verbena::memory {

Result<MadviseCalls> MadviseCalls::find() {
  // Listed first, so that one descriptor is enough.
  std::error_code error;
  const std::vector<std::filesystem::path> threads(
      std::filesystem::directory_iterator("/proc/self/task", error), {});
  if (is_shortage(error.value())) {
    return fail(ErrorCode::kSystem, "cannot list /proc/self/task: " + error_text(error.value()));
  }
  MadviseCalls found;
  for (const std::filesystem::path& thread : threads) {
    const std::string text = VERBENA_TRY(read_proc(thread / "syscall"));
    long number = -1;
    std::array<std::uint64_t, 4> arguments{};
    std::sscanf(text.c_str(), "%ld %" SCNx64 " %" SCNx64 " %" SCNx64 " %" SCNx64, &number,
                arguments.data(), &arguments[1], &arguments[2], &arguments[3]);
    if (number == SYS_madvise) {
      const PageRun bytes = PageRun{arguments[0], arguments[1]}.widened(page_size());
      found.calls_.push_back({bytes.first, bytes.end(), arguments[2] & UINT32_MAX});
    } else if (number == SYS_process_madvise) {
      // Its ranges are in memory that may be missing, so they are not looked at.
      found.calls_.push_back({0, UINTPTR_MAX, arguments[3] & UINT32_MAX});
    }
  }
  return found;
}

std::optional<bool> MadviseCalls::removes(std::uintptr_t start, std::uintptr_t end) const {
  bool keeps = false;
  bool may_remove = false;
  for (const Call& call : calls_) {
    if (call.start > start || call.end < end) continue;
    // If two calls cover it and one removes it, then it goes, whichever was announced.
    if (call.advice == MADV_REMOVE && call.end != UINTPTR_MAX) return true;
    may_remove |= call.advice == MADV_REMOVE;
    keeps |= call.advice == MADV_DONTNEED || call.advice == MADV_DONTNEED_LOCKED;
  }
  return keeps != may_remove ? std::optional(may_remove) : std::nullopt;
}

}  // namespace verbena::memory
