#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace verbena::memory {

struct PageRun {
  std::uint64_t first = 0;
  std::uint64_t count = 0;

  static PageRun between(std::uint64_t first, std::uint64_t end) {
    return {first, end - std::min(first, end)};
  }
  [[nodiscard]] std::uint64_t end() const { return first + count; }
  [[nodiscard]] bool empty() const { return count == 0; }
  [[nodiscard]] PageRun within(PageRun other) const {
    return between(std::max(first, other.first), std::min(end(), other.end()));
  }
  // Out to multiples of `unit`.
  [[nodiscard]] PageRun widened(std::uint64_t unit) const {
    return between(first / unit * unit, (end() + unit - 1) / unit * unit);
  }
  friend bool operator==(const PageRun&, const PageRun&) = default;
};

// Counted from the start of a region.
struct ByteRange {
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
  [[nodiscard]] std::uint64_t end() const { return offset + size; }
};

// How a region divides into pages. They are the source's own, so the first and the last may be
// partial: the region starts `skew` bytes into page 0.
struct PageGrid {
  std::uint64_t page_size = 0;
  std::uint64_t skew = 0;
  std::uint64_t size = 0;

  [[nodiscard]] PageRun all() const { return pages_touching({0, size}); }
  [[nodiscard]] PageRun pages_touching(ByteRange bytes) const {
    if (bytes.size == 0) return {};
    return PageRun::between((skew + bytes.offset) / page_size,
                            (skew + bytes.end() - 1) / page_size + 1);
  }
  // `pages` is not empty, and lies within `all`.
  [[nodiscard]] ByteRange bytes_of(PageRun pages) const {
    const std::uint64_t start = std::max(pages.first * page_size, skew) - skew;
    return {start, std::min(pages.end() * page_size - skew, size) - start};
  }
};

// A set of the pages of one region. Runs must lie within the region. Only blocks that are partly in
// the set have a bit for each page, so the vast holes of a sparse region cost next to nothing.
class PageSet {
 public:
  explicit PageSet(std::uint64_t page_count = 0);

  void add(PageRun pages) { assign(true, pages); }
  void remove(PageRun pages) { assign(false, pages); }
  [[nodiscard]] bool contains(PageRun pages) const { return first_missing(pages) == pages.end(); }
  [[nodiscard]] std::uint64_t count() const { return count_; }
  [[nodiscard]] std::uint64_t count_shared(const PageSet& other) const;

  // The first stretch of `within` that is in the set, or that is not; empty if there is none.
  [[nodiscard]] PageRun first_run(PageRun within) const { return first_of(true, within); }
  [[nodiscard]] PageRun first_gap(PageRun within) const { return first_of(false, within); }

  // The first page of `within` that is in the set, or that is not; or else its end.
  [[nodiscard]] std::uint64_t first_member(PageRun within) const {
    return find(true, within.first, within.end());
  }
  [[nodiscard]] std::uint64_t first_missing(PageRun within) const {
    return find(false, within.first, within.end());
  }

  // `visit` may change the set up to the end of the run that it is given.
  void for_each_run(PageRun within, const auto& visit) const {
    for (PageRun run = first_run(within); !run.empty();
         run = first_run(PageRun::between(run.end(), within.end()))) {
      visit(run);
    }
  }
  void for_each_gap(PageRun within, const auto& visit) const {
    for (PageRun gap = first_gap(within); !gap.empty();
         gap = first_gap(PageRun::between(gap.end(), within.end()))) {
      visit(gap);
    }
  }

 private:
  struct Block {
    std::uint64_t count = 0;
    std::vector<std::uint64_t> words;  // Empty if it has none of its pages, or all.
  };

  [[nodiscard]] PageRun pages_of(std::size_t block) const;
  void assign(bool member, PageRun pages);
  [[nodiscard]] std::uint64_t find(bool member, std::uint64_t from, std::uint64_t end) const;
  [[nodiscard]] PageRun first_of(bool member, PageRun within) const;

  std::uint64_t page_count_;
  std::uint64_t count_ = 0;
  std::vector<Block> blocks_;
};

std::size_t page_size();
// The usual transparent huge page.
constexpr std::size_t kHugePage = 2 << 20;

}  // namespace verbena::memory
