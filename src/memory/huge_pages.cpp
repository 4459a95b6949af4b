#include "memory/huge_pages.hpp"

#include <sys/mman.h>

#include <map>
#include <utility>

#include "memory/kernel.hpp"

namespace verbena::memory {
namespace {

// Each adds a mapping, of which a process may usually have 65,530.
constexpr std::size_t kMostSplits = 8192;

bool is_dense(std::uint64_t data, std::uint64_t size) { return 4 * data >= 3 * size; }

// A region's division into the places of huge pages. The first and the last may be partial.
PageGrid blocks_of(const Region& region) {
  return {kHugePage, reinterpret_cast<std::uintptr_t>(region.memory.data()) % kHugePage,
          region.memory.size()};
}

void advise_pages_in(std::span<std::byte> bytes, int advice) {
  const std::size_t page = page_size();
  const std::size_t head = -reinterpret_cast<std::uintptr_t>(bytes.data()) % page;
  if (bytes.size() >= head + page) {
    madvise(&bytes[head], (bytes.size() - head) / page * page, advice);
  }
}

}  // namespace

HugePages::HugePages(std::span<const Region> regions) : regions_(regions), states_(regions.size()) {
  for (std::size_t index = 0; index < regions.size(); ++index) {
    const Region& region = regions[index];
    states_[index].is_managed = region.memory.size() >= kHugePage &&
                                region.mapping.granule == page_size() &&
                                region.mapping.huge_pages != HugePageUse::kRefused;
    if (states_[index].is_managed && region.mapping.huge_pages == HugePageUse::kWanted) {
      advise(index, 0, Advice::kSmall);
    }
  }
}

void HugePages::expect(std::size_t region, std::span<const ByteRange> data, std::uint64_t end) {
  State& state = states_[region];
  if (!state.is_managed) return;
  const PageGrid blocks = blocks_of(regions_[region]);
  std::map<std::uint64_t, std::uint64_t> data_in_block;
  for (const ByteRange bytes : data) {
    state.first_data = std::min(state.first_data, bytes.offset);
    const PageRun touched = blocks.pages_touching(bytes);
    for (std::uint64_t block = touched.first; block < touched.end(); ++block) {
      const ByteRange whole = blocks.bytes_of({block, 1});
      data_in_block[block] +=
          std::min(whole.end(), bytes.end()) - std::max(whole.offset, bytes.offset);
    }
  }

  for (const auto& [block, size] : data_in_block) {
    if (block + 1 == state.next_block) state.last_data += size;
    if (block < state.next_block) continue;
    if (block > state.next_block) advise(region, state.next_block, Advice::kSmall);
    // Where only its beginning is known, a block is taken to be like the one before.
    const ByteRange whole = blocks.bytes_of({block, 1});
    const std::uint64_t known = std::min(whole.end(), end) - whole.offset;
    const bool follows_dense = block == state.next_block && is_dense(state.last_data, kHugePage);
    const bool is_huge = is_dense(size, follows_dense ? known : whole.size);
    advise(region, block, is_huge ? Advice::kHuge : Advice::kSmall);
    state.huge_blocks += is_huge ? 1 : 0;
    state.next_block = block + 1;
    state.last_data = size;
  }
  // Later rounds may write a page here and there into the hole that follows.
  if (state.next_block < blocks.all().end() &&
      end >= blocks.bytes_of({state.next_block, 1}).end()) {
    advise(region, state.next_block, Advice::kSmall);
  }
}

void HugePages::advise(std::size_t region, std::uint64_t block, Advice advice) {
  State& state = states_[region];
  const Region& it = regions_[region];
  const bool is_small_already =
      state.advice == Advice::kUntouched && it.mapping.huge_pages != HugePageUse::kWanted;
  if (advice == state.advice || (advice == Advice::kSmall && is_small_already)) return;
  if (block != 0) {
    if (advice == Advice::kHuge && splits_ >= kMostSplits) return;
    ++splits_;
    // The kernel joins the parts of an anonymous mapping again only if it had been written to
    // before it was split. This page is about to be in any case.
    if (!std::exchange(state.is_split, true) && it.mapping.backing == Backing::kAnonymous) {
      const auto address = reinterpret_cast<std::uintptr_t>(&it.memory[state.first_data]);
      madvise(reinterpret_cast<void*>(address / page_size() * page_size()), 1, MADV_POPULATE_WRITE);
    }
  }
  state.advice = advice;
  advise_pages_in(it.memory.subspan(blocks_of(it).bytes_of({block, 1}).offset),
                  advice == Advice::kHuge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
}

void HugePages::expect_everything() {
  for (std::size_t index = 0; index < regions_.size(); ++index) {
    State& state = states_[index];
    if (!state.is_managed || state.next_block != 0) continue;
    advise(index, 0, Advice::kHuge);
    state.huge_blocks = state.next_block = blocks_of(regions_[index]).all().end();
  }
}

// A region too small for a huge page of its own could still be covered by a neighbour's.
void HugePages::forbid() {
  for (std::size_t index = 0; index < regions_.size(); ++index) {
    State& state = states_[index];
    const bool was_wanted = regions_[index].mapping.huge_pages == HugePageUse::kWanted;
    if (state.is_managed && state.advice == Advice::kUntouched && !was_wanted) continue;
    advise_pages_in(regions_[index].memory, MADV_NOHUGEPAGE);
    state.advice = Advice::kSmall;
    state.is_split = false;
  }
}

void HugePages::finish() {
  for (std::size_t index = 0; index < regions_.size(); ++index) {
    State& state = states_[index];
    if (!state.is_managed || state.advice == Advice::kUntouched) continue;
    const std::uint64_t count = blocks_of(regions_[index]).all().count;
    const bool is_huge = regions_[index].mapping.huge_pages == HugePageUse::kWanted ||
                         is_dense(state.huge_blocks, count);
    const Advice advice = is_huge ? Advice::kHuge : Advice::kSmall;
    if (std::exchange(state.is_split, false) || advice != state.advice) {
      advise_pages_in(regions_[index].memory, is_huge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
    }
    state.advice = advice;
    state.next_block = count;
  }
}

}  // namespace verbena::memory
