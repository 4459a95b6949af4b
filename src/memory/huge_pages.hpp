#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "memory/region.hpp"

namespace verbena::memory {

// Has the destination's regions use transparent huge pages only where the data is dense. Filling
// them is several times as fast, but each costs 2 MiB however little it holds.
//
// The first round comes in order of address. So the advice is given from the current block to the
// region's end, and changes only where the density does. One thread uses it.
class HugePages {
 public:
  // The regions outlive it.
  explicit HugePages(std::span<const Region> regions);
  HugePages(const HugePages&) = delete;
  HugePages& operator=(const HugePages&) = delete;
  ~HugePages() { finish(); }

  // Before these bytes are written: they are all the data that is yet to come below `end`.
  void expect(std::size_t region, std::span<const ByteRange> data, std::uint64_t end);
  // For memory that is about to be allocated whole in any case.
  void expect_everything();
  // Until `finish`, no fault and no collapse fills the pages around the one that is touched.
  void forbid();
  // Gives each region one advice again, so that it is one mapping. It is for huge pages if the
  // application or the system had asked for them, or if most of the region is dense.
  void finish();

 private:
  enum class Advice { kUntouched, kHuge, kSmall };
  struct State {
    bool is_managed = false;
    Advice advice = Advice::kUntouched;  // From `next_block` on.
    bool is_split = false;
    std::uint64_t next_block = 0;  // No data has come from here on.
    std::uint64_t last_data = 0;   // The bytes that have come in the block before it.
    std::uint64_t huge_blocks = 0;
    std::uint64_t first_data = UINT64_MAX;
  };

  void advise(std::size_t region, std::uint64_t block, Advice advice);

  const std::span<const Region> regions_;
  std::vector<State> states_;
  std::size_t splits_ = 0;
};

}  // namespace verbena::memory
