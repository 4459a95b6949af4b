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

Expected<PageTables> PageTables::open(Method method) {
  PageTables tables;
  tables.pagemap_.reset(::open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC));
  if (!tables.pagemap_) return unreadable();
  pm_scan_arg nothing{.size = sizeof nothing};
  tables.can_scan_ =
      method == Method::kScan && ioctl(tables.pagemap_.get(), PAGEMAP_SCAN, &nothing) == 0;
  pm_scan_arg guards{.size = sizeof guards, .return_mask = PAGE_IS_GUARD};
  if (tables.can_scan_ && ioctl(tables.pagemap_.get(), PAGEMAP_SCAN, &guards) == 0) {
    tables.guard_category_ = PAGE_IS_GUARD;
  }
  return tables;
}

Expected<> PageTables::classify(
    std::span<std::byte> pages,
    const std::function<void(std::span<std::byte>, State)>& visit) const {
  if (!can_scan_) return read_entries(pages, visit);
  const pm_scan_arg written_or_not_present{.category_inverted = PAGE_IS_PRESENT,
                                           .category_anyof_mask = PAGE_IS_WRITTEN | PAGE_IS_PRESENT,
                                           .return_mask = PAGE_IS_WRITTEN | PAGE_IS_PRESENT |
                                                          PAGE_IS_SWAPPED | PAGE_IS_PFNZERO |
                                                          guard_category_};
  return scan(pages, written_or_not_present, [&](std::span<std::byte> run, std::uint64_t found) {
    if ((found & PAGE_IS_GUARD) != 0) return visit(run, State::kAbsent);
    if ((found & PAGE_IS_PFNZERO) != 0) return visit(run, State::kZeroPage);
    const bool is_present = (found & PAGE_IS_PRESENT) != 0;
    const bool is_swapped = (found & PAGE_IS_SWAPPED) != 0;
    // Kernels differ on whether a page with no entry counts as written.
    const bool is_protected = !is_present && is_swapped && (found & PAGE_IS_WRITTEN) == 0;
    visit(run, *state_of(is_present, is_swapped, is_protected));
  });
}

Expected<> PageTables::protect_writable(
    std::span<std::byte> pages, const std::function<void(std::span<std::byte>)>& visit) const {
  // Holes are left out, since protecting them would build their page tables.
  const pm_scan_arg request{.flags = PM_SCAN_WP_MATCHING | PM_SCAN_CHECK_WPASYNC,
                            .category_inverted = PAGE_IS_PFNZERO | guard_category_,
                            .category_mask = PAGE_IS_WRITTEN | PAGE_IS_PFNZERO | guard_category_,
                            .category_anyof_mask = PAGE_IS_PRESENT | PAGE_IS_SWAPPED,
                            .return_mask = PAGE_IS_WRITTEN};
  return scan(pages, request, [&](std::span<std::byte> run, std::uint64_t) { visit(run); });
}

bool PageTables::is_guard(const std::byte* page) const {
  std::uint64_t entry = 0;
  return pread(pagemap_.get(), &entry, sizeof entry, position_of(page)) == sizeof entry &&
         (entry & PM_GUARD_REGION) != 0;
}

Expected<> PageTables::scan(
    std::span<std::byte> pages, pm_scan_arg request,
    const std::function<void(std::span<std::byte>, std::uint64_t)>& visit) const {
  // No longer than the kernel's own buffer: past that, some kernels report a stale `walk_end`.
  std::array<page_region, 512> ranges;
  request.size = sizeof request;
  request.start = reinterpret_cast<std::uintptr_t>(pages.data());
  request.end = request.start + pages.size();
  request.vec = reinterpret_cast<std::uintptr_t>(ranges.data());
  request.vec_len = ranges.size();
  for (; request.start < request.end; request.start = request.walk_end) {
    const int count = ioctl(pagemap_.get(), PAGEMAP_SCAN, &request);
    if (count < 0) return unreadable();
    for (const page_region& range : std::span(ranges).first(count)) {
      visit({reinterpret_cast<std::byte*>(range.start), range.end - range.start}, range.categories);
    }
  }
  return {};
}

Expected<> PageTables::read_entries(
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
          state_of((entry & PM_PRESENT) != 0, (entry & PM_SWAP) != 0, (entry & PM_UFFD_WP) != 0);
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
