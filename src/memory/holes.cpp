#include "memory/holes.hpp"

#include <sys/mman.h>
#include <sys/sysinfo.h>

#include <array>

#include "memory/file.hpp"

namespace verbena::memory {
namespace {

// The region's own pages need not be this host's: at the destination they are the source's.
std::span<std::byte> host_pages_around(const Region& region, ByteRange bytes) {
  const std::size_t size = page_size();
  const auto start = reinterpret_cast<std::uintptr_t>(&region.memory[bytes.offset]);
  const std::uintptr_t first = start / size * size;
  return {reinterpret_cast<std::byte*>(first),
          (start + bytes.size - first + size - 1) / size * size};
}

ByteRange part_within(const Region& region, std::span<std::byte> pages, ByteRange within) {
  const std::byte* base = region.memory.data();
  const std::byte* start = std::max<const std::byte*>(pages.data(), base + within.offset);
  const std::byte* end =
      std::min<const std::byte*>(pages.data() + pages.size(), base + within.end());
  return {static_cast<std::uint64_t>(start - base), static_cast<std::uint64_t>(end - start)};
}

void by_file(const Region& region, ByteRange within, const std::function<void(ByteRange)>& visit) {
  if (region.file.fd < 0) return visit(within);
  file::find_data(region.file, within, visit);
}

bool has_swap() {
  struct sysinfo system{};
  return sysinfo(&system) != 0 || system.totalswap != 0;
}

}  // namespace

HoleFinder::HoleFinder() : tables_(PageTables::open(PageTables::Method::kScan)) {}

void HoleFinder::find_data(const Region& region, PageRun within,
                           const std::function<void(PageRun)>& visit) const {
  if (within.empty()) return;
  const ByteRange bytes = region.grid.bytes_of(within);
  std::uint64_t visited = within.first;
  const Visit as_pages = [&](ByteRange data) {
    const PageRun run =
        PageRun::between(visited, within.end()).within(region.grid.pages_touching(data));
    if (run.empty()) return;
    visited = run.end();
    visit(run);
  };
  if (region.is_file()) return by_file(region, bytes, as_pages);
  switch (region.mapping.backing) {
    case Backing::kAnonymous:
      return by_page_tables(region, bytes, as_pages);
    case Backing::kPrivateHuge:
    case Backing::kSharedMemory:
      return by_residence(region, bytes, as_pages);
    case Backing::kSharedFile:
      return by_file(region, bytes, as_pages);
    case Backing::kOther:
      return as_pages(bytes);
  }
}

void HoleFinder::by_page_tables(const Region& region, ByteRange within, const Visit& visit) const {
  std::uint64_t next = within.offset;
  if (tables_) {
    // After a failure, the rest counts as data.
    std::ignore = tables_->classify(host_pages_around(region, within),
                                    [&](std::span<std::byte> pages, PageTables::State state) {
                                      if (!PageTables::is_hole(state)) return;
                                      const ByteRange hole = part_within(region, pages, within);
                                      visit({next, hole.offset - next});
                                      next = hole.end();
                                    });
  }
  visit({next, within.end() - next});
}

void HoleFinder::by_residence(const Region& region, ByteRange within, const Visit& visit) const {
  // To mincore, a page in swap looks like a hole; only the file can tell them apart.
  const bool may_be_swapped = region.mapping.backing == Backing::kSharedMemory && has_swap();
  const std::size_t size = page_size();
  std::array<unsigned char, 4096> resident{};
  for (std::span<std::byte> rest = host_pages_around(region, within); !rest.empty();) {
    const std::size_t count = std::min(resident.size(), rest.size() / size);
    if (mincore(rest.data(), count * size, resident.data()) != 0) resident.fill(1);
    for (std::size_t first = 0, end = 0; first < count; first = end) {
      const int is_resident = resident[first] & 1;
      while (end < count && (resident[end] & 1) == is_resident) ++end;
      const ByteRange bytes =
          part_within(region, rest.subspan(first * size, (end - first) * size), within);
      if (is_resident != 0) {
        visit(bytes);
      } else if (may_be_swapped) {
        by_file(region, bytes, visit);
      }
    }
    rest = rest.subspan(count * size);
  }
}

}  // namespace verbena::memory
