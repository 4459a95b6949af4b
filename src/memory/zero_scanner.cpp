#include "memory/zero_scanner.hpp"

#include <array>
#include <cstring>

#include "memory/zero.hpp"

namespace verbena::memory {
namespace {

constexpr std::uint64_t kSampleSize = 32;
constexpr std::uint64_t kPagesPerScan = 512;
constexpr std::uint64_t kSamplesAtOnce = 128;  // Their lines fit in the first-level cache.
constexpr std::uint64_t kCacheLine = 64;
constexpr std::uint64_t kLargestCopy = 256 << 10;

// Each page is sampled at another offset. At the same one, the lines would compete for one set of
// the cache and be evicted before they are copied, which is four times as slow.
iovec prefetch_sample(const Region& region, std::uint64_t page) {
  const std::uint64_t size = page_size();
  const auto first_page = reinterpret_cast<std::uintptr_t>(region.memory.data()) & ~(size - 1);
  const std::uintptr_t sample = first_page + page * size + (page * kCacheLine & (size - 1));
  __builtin_prefetch(reinterpret_cast<void*>(sample));
  // On Intel's processors, even a short `rep movsb` waits for the next line.
  __builtin_prefetch(reinterpret_cast<void*>(sample + kCacheLine));
  return {reinterpret_cast<void*>(sample), kSampleSize};
}

}  // namespace

std::span<const ZeroScanner::Run> ZeroScanner::scan(const Region& region, PageRun pages,
                                                    std::size_t most_runs) {
  runs_.clear();
  most_runs_ = most_runs;
  pages.count = std::min(pages.count, kPagesPerScan);
  if (pages.empty() || !take_samples(region, pages)) return {};
  const std::uint64_t most_copied = std::max<std::uint64_t>(kLargestCopy / page_size(), 1);
  for (std::uint64_t first = 0, end = 0; first < pages.count; first = end) {
    const bool may_be_zero = is_sample_zero(first);
    const std::uint64_t limit =
        may_be_zero ? std::min(first + most_copied, pages.count) : pages.count;
    while (end < limit && is_sample_zero(end) == may_be_zero) ++end;
    const PageRun run{pages.first + first, end - first};
    if (!may_be_zero) {
      if (!add(run, false)) break;
      continue;
    }
    const std::span<const std::byte> bytes = region.bytes_of(run);
    whole_pages_.resize(most_copied * page_size());
    const std::span<std::byte> copy = std::span(whole_pages_).first(bytes.size());
    if (!reader_.copy(bytes, copy) || !add_copy(region.grid, run, copy)) break;
  }
  return runs_;
}

std::span<const ZeroScanner::Run> ZeroScanner::scan_copy(const PageGrid& grid, PageRun pages,
                                                         std::span<const std::byte> copy,
                                                         std::size_t most_runs) {
  runs_.clear();
  most_runs_ = most_runs;
  add_copy(grid, pages, copy);
  return runs_;
}

bool ZeroScanner::take_samples(const Region& region, PageRun pages) {
  samples_.resize(pages.count * kSampleSize);
  for (std::uint64_t done = 0; done < pages.count; done += kSamplesAtOnce) {
    pieces_.resize(std::min(pages.count - done, kSamplesAtOnce));
    std::uint64_t page = pages.first + done;
    for (iovec& piece : pieces_) piece = prefetch_sample(region, page++);
    const auto to = std::span(samples_).subspan(done * kSampleSize, pieces_.size() * kSampleSize);
    if (!reader_.gather(pieces_, to)) return false;
  }
  // The sample of a partial page may lie outside the region.
  for (const std::uint64_t index : {std::uint64_t{0}, pages.count - 1}) {
    if (region.grid.bytes_of({pages.first + index, 1}).size == page_size()) continue;
    std::ranges::fill(std::span(samples_).subspan(index * kSampleSize, kSampleSize), std::byte{});
  }
  return true;
}

bool ZeroScanner::is_sample_zero(std::uint64_t index) const {
  static constexpr std::array<std::byte, kSampleSize> kZeros{};
  return std::memcmp(&samples_[index * kSampleSize], kZeros.data(), kSampleSize) == 0;
}

bool ZeroScanner::add_copy(const PageGrid& grid, PageRun pages, std::span<const std::byte> copy) {
  for (PageRun page{pages.first, 1}; page.first < pages.end(); ++page.first) {
    const std::size_t size = grid.bytes_of(page).size;
    if (!add(page, is_zero(copy.first(size)))) return false;
    copy = copy.subspan(size);
  }
  return true;
}

bool ZeroScanner::add(PageRun pages, bool is_zero) {
  if (!runs_.empty() && runs_.back().is_zero == is_zero) {
    runs_.back().pages.count += pages.count;
  } else if (runs_.size() < most_runs_) {
    runs_.push_back({pages, is_zero});
  } else {
    return false;
  }
  return true;
}

}  // namespace verbena::memory
