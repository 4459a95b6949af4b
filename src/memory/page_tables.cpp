#include "memory/page_tables.hpp"

#include <fcntl.h>

#include <array>
#include <optional>

#include "base/system_error.hpp"
#include "memory/pages.hpp"

namespace verbena::memory {
namespace {

using State = PageTables::State;

std::optional<State> state_of(bool is_present, bool is_swapped, bool is_protected) {
  if (is_protected) return is_present ? std::nullopt : std::optional(State::kUnmapped);
  return is_present || is_swapped ? State::kWritable : State::kAbsent;
}

off_t position_of(const std::byte* page) {
  return static_cast<off_t>(reinterpret_cast<std::uintptr_t>(page) / page_size() * 8);
}

tl::unexpected<Error> unreadable() {
  const int error = errno;
  return fail(is_shortage(error) ? ErrorCode::kSystem : ErrorCode::kUnsupported,
              "cannot read /proc/self/pagemap: " + error_text(error));
}

}  // namespace

Result<PageTables> PageTables::open(Method method) {
  PageTables tables;
  tables.pagemap_.reset(::open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC));
  if (!tables.pagemap_) return unreadable();
  kernel::ScanRequest nothing;
  tables.can_scan_ =
      method == Method::kScan && ioctl(tables.pagemap_.get(), kernel::kScan, &nothing) == 0;
  kernel::ScanRequest guards{.reported = kernel::kPageGuard};
  if (tables.can_scan_ && ioctl(tables.pagemap_.get(), kernel::kScan, &guards) == 0) {
    tables.guard_category_ = kernel::kPageGuard;
  }
  return tables;
}

Result<> PageTables::classify(std::span<std::byte> pages,
                              const std::function<void(std::span<std::byte>, State)>& visit) const {
  using namespace kernel;
  if (!can_scan_) return read_entries(pages, visit);
  const ScanRequest written_or_not_present{
      .inverted = kPagePresent,
      .any_of = kPageWritten | kPagePresent,
      .reported = kPageWritten | kPagePresent | kPageSwapped | kPageZero | guard_category_};
  return scan(pages, written_or_not_present, [&](std::span<std::byte> run, std::uint64_t found) {
    if ((found & kPageGuard) != 0) return visit(run, State::kAbsent);
    if ((found & kPageZero) != 0) return visit(run, State::kZeroPage);
    const bool is_present = (found & kPagePresent) != 0;
    const bool is_swapped = (found & kPageSwapped) != 0;
    // Kernels differ on whether a page with no entry counts as written.
    const bool is_protected = !is_present && is_swapped && (found & kPageWritten) == 0;
    visit(run, *state_of(is_present, is_swapped, is_protected));
  });
}

Result<> PageTables::protect_writable(
    std::span<std::byte> pages, const std::function<void(std::span<std::byte>)>& visit) const {
  using namespace kernel;
  // Holes are left out, since protecting them would build their page tables.
  const ScanRequest request{.flags = kScanProtectMatching | kScanRequireAsynchronous,
                            .inverted = kPageZero | guard_category_,
                            .all_of = kPageWritten | kPageZero | guard_category_,
                            .any_of = kPagePresent | kPageSwapped,
                            .reported = kPageWritten};
  return scan(pages, request, [&](std::span<std::byte> run, std::uint64_t) { visit(run); });
}

bool PageTables::is_guard(const std::byte* page) const {
  std::uint64_t entry = 0;
  return pread(pagemap_.get(), &entry, sizeof entry, position_of(page)) == sizeof entry &&
         (entry & kernel::kEntryGuard) != 0;
}

Result<> PageTables::scan(
    std::span<std::byte> pages, kernel::ScanRequest request,
    const std::function<void(std::span<std::byte>, std::uint64_t)>& visit) const {
  // No longer than the kernel's own buffer: past that, some kernels report a stale `walk_end`.
  std::array<kernel::ScanRange, 512> ranges;
  request.start = reinterpret_cast<std::uintptr_t>(pages.data());
  request.end = request.start + pages.size();
  request.ranges = reinterpret_cast<std::uintptr_t>(ranges.data());
  request.range_count = ranges.size();
  for (; request.start < request.end; request.start = request.walk_end) {
    const int count = ioctl(pagemap_.get(), kernel::kScan, &request);
    if (count < 0) return unreadable();
    for (const kernel::ScanRange& range : std::span(ranges).first(count)) {
      visit({reinterpret_cast<std::byte*>(range.start), range.end - range.start}, range.categories);
    }
  }
  return {};
}

Result<> PageTables::read_entries(
    std::span<std::byte> pages,
    const std::function<void(std::span<std::byte>, State)>& visit) const {
  const std::size_t size = page_size();
  std::array<std::uint64_t, 2048> entries;
  std::optional<State> current;
  std::byte* start = pages.data();
  std::byte* const end = pages.data() + pages.size();
  for (std::byte* page = start; page < end;) {
    const std::size_t wanted = std::min<std::size_t>(entries.size(), (end - page) / size);
    const ssize_t got = pread(pagemap_.get(), entries.data(), wanted * 8, position_of(page));
    if (got <= 0) return unreadable();
    for (const std::uint64_t entry : std::span(entries).first(got / 8)) {
      const std::optional<State> state =
          state_of((entry & kernel::kEntryPresent) != 0, (entry & kernel::kEntrySwapped) != 0,
                   (entry & kernel::kEntryProtected) != 0);
      if (state != current) {
        if (current) visit({start, page}, *current);
        current = state;
        start = page;
      }
      page += size;
    }
  }
  if (current) visit({start, end}, *current);
  return {};
}

}  // namespace verbena::memory
