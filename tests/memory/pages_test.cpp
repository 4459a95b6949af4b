#include "memory/pages.hpp"

#include <gtest/gtest.h>
#include <rapidcheck.h>

#include "memory/zero.hpp"

namespace verbena::memory {
namespace {

PageRun any_run(std::uint64_t limit) {
  const auto first = *rc::gen::resize(100, rc::gen::inRange<std::uint64_t>(0, limit));
  return {first, *rc::gen::inRange<std::uint64_t>(0, limit - first + 1)};
}

TEST(PageSet, AgreesWithAListOfFlags) {
  EXPECT_TRUE(rc::check([](const std::vector<bool>& changes) {
    constexpr std::uint64_t kPages = 300;
    PageSet set(kPages);
    std::vector<bool> expected(kPages);
    for (const bool adds : changes) {
      const PageRun run = any_run(kPages);
      adds ? set.add(run) : set.remove(run);
      for (std::uint64_t page = run.first; page < run.end(); ++page) expected[page] = adds;
    }
    RC_ASSERT(set.count() == static_cast<std::uint64_t>(std::ranges::count(expected, true)));

    const PageRun window = any_run(kPages);
    std::vector<bool> visited(kPages);
    set.for_each_run(window, [&](PageRun run) {
      RC_ASSERT(run.first == 0 || !visited[run.first - 1]);  // Runs are as long as they can be.
      for (std::uint64_t page = run.first; page < run.end(); ++page) visited[page] = true;
    });
    for (std::uint64_t page = 0; page < kPages; ++page) {
      RC_ASSERT(visited[page] == (expected[page] && !window.within({page, 1}).empty()));
    }
  }));
}

TEST(PageSet, AgreesAcrossItsBlocks) {
  constexpr std::uint64_t kUnit = 1 << 13;  // Runs end at the borders of blocks, or next to them.
  constexpr std::uint64_t kPages = 14 * kUnit + 1;
  const auto near_border = [&] {
    const auto border = *rc::gen::resize(100, rc::gen::inRange<std::uint64_t>(0, 15)) * kUnit;
    return std::min(kPages, border + *rc::gen::element<std::uint64_t>(0, 0, 0, 1, kUnit - 1));
  };
  EXPECT_TRUE(rc::check([&](std::array<bool, 12> changes) {
    std::array sets{PageSet(kPages), PageSet(kPages)};
    std::array expected{std::string(kPages, '-'), std::string(kPages, '-')};
    for (std::size_t i = 0; i < changes.size(); ++i) {
      const std::uint64_t first = near_border();
      const PageRun run = PageRun::between(first, near_border());
      changes[i] ? sets[i % 2].add(run) : sets[i % 2].remove(run);
      expected[i % 2].replace(run.first, run.count, run.count, changes[i] ? 'x' : '-');
    }
    std::string seen(kPages, '-');
    std::uint64_t count = 0;
    std::uint64_t shared = 0;
    sets[0].for_each_run({0, kPages}, [&](PageRun run) {
      seen.replace(run.first, run.count, run.count, 'x');
      count += run.count;
      sets[1].for_each_run(run, [&](PageRun both) { shared += both.count; });
    });
    RC_ASSERT(seen.compare(expected[0]) == 0);
    RC_ASSERT(sets[0].count() == count);
    RC_ASSERT(sets[0].count_shared(sets[1]) == shared);
  }));
}

TEST(PageGrid, PagesTileTheRegion) {
  EXPECT_TRUE(rc::check([](std::uint16_t skew, std::uint16_t size) {
    const PageGrid grid{4096, skew % 4096U, size};
    std::uint64_t next = 0;
    for (std::uint64_t page = 0; page < grid.all().end(); ++page) {
      const ByteRange bytes = grid.bytes_of({page, 1});
      RC_ASSERT(bytes.offset == next);
      RC_ASSERT(grid.pages_touching(bytes) == (PageRun{page, 1}));
      next = bytes.end();
    }
    RC_ASSERT(next == size);
  }));
}

TEST(ZeroDetectors, SeeOneSetBitAnywhereInsideAndNoneOutside) {
  for (const ZeroDetector& detector : zero_detectors()) {
    for (const std::size_t size : {0, 1, 63, 64, 65, 200, 4096}) {
      std::vector<std::byte> bytes(size + 2);
      const auto inside = std::span(bytes).subspan(1, size);
      for (std::size_t at = 0; at < bytes.size(); ++at) {
        bytes[at] = std::byte{1} << at % 8;
        ASSERT_EQ(detector.is_zero(inside), at == 0 || at == size + 1) << detector.name << at;
        bytes[at] = std::byte{0};
      }
    }
  }
}

}  // namespace
}  // namespace verbena::memory
