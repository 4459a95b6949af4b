#include "memory/tracking/tracker.hpp"

#include "memory/workload.hpp"

namespace verbena::test {
namespace {

using memory::PageRun;

// Stands in for a destination: copies what the tracker calls dirty, and nothing else.
class Mirror {
 public:
  explicit Mirror(const Source& source) : copy_(source.regions[0].memory.size(), std::byte{0xee}) {
    const std::span<std::byte> bytes = source.regions[0].memory;
    region_.memory = bytes;
    region_.grid = {kPage, reinterpret_cast<std::uintptr_t>(bytes.data()) % kPage, bytes.size()};
    region_.mapping = memory::AddressSpace::read().value().describe(bytes).value();
    tracker_.emplace(memory::Tracker::create(source, {&region_, 1}, source.tracking).value());
  }

  // Returns the number of dirty pages.
  std::uint64_t update() {
    EXPECT_TRUE(tracker_->collect());
    return copy_dirty();
  }

  void update_last() {
    EXPECT_TRUE(tracker_->begin_last());
    for (PageRun part{0, 512}; part.first < region_.grid.all().end(); part.first = part.end()) {
      EXPECT_TRUE(tracker_->collect_last(0, part.within(region_.grid.all())));
    }
    copy_dirty();
  }

  [[nodiscard]] std::span<const std::byte> copy() const { return copy_; }
  [[nodiscard]] std::uint64_t data_pages() const { return tracker_->data(0).count(); }

 private:
  std::uint64_t copy_dirty() {
    const std::uint64_t count = tracker_->dirty(0).count();
    tracker_->dirty(0).for_each_run(region_.grid.all(), [&](PageRun run) {
      tracker_->dirty(0).remove(run);
      const memory::ByteRange all = region_.grid.bytes_of(run);
      std::memset(&copy_[all.offset], 0, all.size);
      tracker_->data(0).for_each_run(run, [&](PageRun data) {
        const memory::ByteRange bytes = region_.grid.bytes_of(data);
        std::memcpy(&copy_[bytes.offset], &region_.memory[bytes.offset], bytes.size);
      });
    });
    return count;
  }

  std::vector<std::byte> copy_;
  memory::Region region_;
  std::optional<memory::Tracker> tracker_;
};

using Tracker = EveryTracker;
INSTANTIATE_TEST_SUITE_P(Each, Tracker, Tracker::cases(), Tracker::name);

TEST_P(Tracker, ReportsEveryChange) {
  const Source source = workload->as_source(tracking);
  Mirror mirror(source);
  for (int round = 0; round < 4; ++round) {
    mirror.update();
    for (int step = 0; step < 500; ++step) workload->step();
  }
  mirror.update_last();
  EXPECT_TRUE(same(mirror.copy(), workload->region()));
}

TEST_P(Tracker, ReportsLittleElse) {
  const Source source = workload->as_source(tracking);
  Mirror mirror(source);
  mirror.update();
  EXPECT_EQ(mirror.update(), 0);
  if (tracking == Tracking::kBitmap) return;
  memory.bytes()[3 * kMiB] = std::byte{7};
  const std::uint64_t dirty = mirror.update();
  EXPECT_GE(dirty, 1);
  EXPECT_LE(dirty, memory.granule() / kPage);
}

TEST_P(Tracker, KnowsTheHoles) {
  const Source source = workload->as_source(tracking);
  Mirror mirror(source);
  mirror.update();
  // Only a mapping that has touched a shared huge page can see that it is there.
  if (std::get<Kind>(GetParam()) == Kind::kSharedHugetlb) {
    EXPECT_GE(mirror.data_pages() * kPage, workload->region().size());
  } else {
    // Half is filled. A huge page, transparent or not, can round that up, and an edge counts too.
    EXPECT_LT(mirror.data_pages() * kPage, memory.is_huge() ? 8 * kMiB : 7 * kMiB);
  }
}

TEST(SharedMemory, APunchedHoleAndAnUnmappedWriteAreBothSeen) {
  for (const Tracking tracking : {Tracking::kAuto, Tracking::kSynchronous}) {
    if (!kernel::has_write_protection()) GTEST_SKIP() << "no write protection";
    const Memory memory(kMiB, Kind::kMemfd);
    Workload workload(memory, 0, 0);
    const Source source = workload.as_source(tracking);
    Mirror mirror(source);
    mirror.update();
    ASSERT_EQ(fallocate(memory.fd(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, kPage), 0);
    memory.bytes().back() = std::byte{1};
    ASSERT_EQ(madvise(&memory.bytes()[kMiB - kPage], kPage, MADV_DONTNEED), 0);
    mirror.update_last();
    EXPECT_EQ(allocated_bytes(memory.fd()), kMiB / 2);
    EXPECT_TRUE(same(mirror.copy(), memory.bytes()));
  }
}

}  // namespace
}  // namespace verbena::test
