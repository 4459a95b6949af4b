#pragma once

#include <span>
#include <vector>

#include "memory/safe_reader.hpp"

namespace verbena::memory {

// Divides pages into the runs that hold only zeros and those that do not. One thread uses it, and
// a result lasts until its next call.
class ZeroScanner {
 public:
  struct Run {
    PageRun pages;
    bool is_zero = false;
  };

  explicit ZeroScanner(const SafeReader& reader) : reader_(reader) {}

  // Both cover the front of `pages`, in at most `most_runs` runs.
  //
  // In the region's own memory, where a page in use costs two cache lines. It ends early, perhaps
  // with no run at all, near a page that cannot be read.
  std::span<const Run> scan(const Region& region, PageRun pages, std::size_t most_runs);
  // In a copy of those pages.
  std::span<const Run> scan_copy(const PageGrid& grid, PageRun pages,
                                 std::span<const std::byte> copy, std::size_t most_runs);

 private:
  bool take_samples(const Region& region, PageRun pages);
  [[nodiscard]] bool is_sample_zero(std::uint64_t index) const;
  // These give false once there is no room for another run.
  bool add_copy(const PageGrid& grid, PageRun pages, std::span<const std::byte> copy);
  bool add(PageRun pages, bool is_zero);

  const SafeReader& reader_;
  std::size_t most_runs_ = 0;
  std::vector<Run> runs_;
  std::vector<iovec> pieces_;
  std::vector<std::byte> samples_;
  std::vector<std::byte> whole_pages_;
};

}  // namespace verbena::memory
