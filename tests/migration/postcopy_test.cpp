// Postcopy on a link that holds. resume_test.cpp breaks it.

#include <sys/syscall.h>

#include <fstream>

#include "migration/trip.hpp"

namespace verbena::test {
namespace {

using EveryKind = WithPostcopy<testing::TestWithParam<std::tuple<Kind, Mode>>>;
using Postcopy = WithPostcopy<testing::Test>;

INSTANTIATE_TEST_SUITE_P(Each, EveryKind,
                         testing::Combine(testing::Values(Kind::kAnonymous, Kind::kShared,
                                                          Kind::kMemfd, Kind::kHugetlb,
                                                          Kind::kSharedHugetlb),
                                          testing::Values(Mode::kPostcopy, Mode::kAuto)));

// Threads compare every page, some in the same order and some in their own.
void read_in_threads(std::span<const std::byte> memory, std::span<const std::byte> expected) {
  std::vector<std::jthread> readers;
  for (const std::size_t stride : {1, 1, 1, 127, 509, 1021}) {
    readers.emplace_back([=] {
      const std::size_t pages = memory.size() / kPage;
      for (std::size_t step = 0; step < pages; ++step) {
        const std::size_t at = step * stride % pages * kPage;
        ASSERT_TRUE(same(memory.subspan(at, kPage), expected.subspan(at, kPage))) << at;
      }
    });
  }
}

TEST_P(EveryKind, ManyThreadsSeeTheMemoryAsItWasWhenPaused) {
  const auto [kind, mode] = GetParam();
  const Memory from(8 * kMiB, kind);
  const Memory to(8 * kMiB, kind);
  if (to.bytes().empty()) GTEST_SKIP() << "the kernel has too few hugetlb pages";
  fill(to.bytes(), 99);
  Workload workload(from, 0, 0);
  Trip trip(mode);
  trip.source = workload.as_source(Tracking::kBitmap);
  // The workload outruns the link, in its first half.
  trip.source.collect_dirty = [&, log = trip.source.collect_dirty](std::size_t region,
                                                                   auto bitmap) {
    for (int step = 0; step < 100; ++step) workload.step();
    return log(region, bitmap).map([&] {
      std::ranges::fill(bitmap.first(bitmap.size() / 2), ~0ULL);
    });
  };
  trip.places = {{.memory = to.bytes()}};
  trip.send_options.max_bandwidth = 50 * kMiB;
  trip.send_options.max_downtime = 1ms;
  trip.destination.resume = [&] { read_in_threads(to.bytes(), from.bytes()); };

  ASSERT_TRUE(trip.succeeds());
  EXPECT_TRUE(same(to.bytes(), from.bytes()));
  for (const Report& report : {trip.sent, trip.received}) {
    EXPECT_EQ(report.mode, Mode::kPostcopy);
    EXPECT_EQ(report.rounds > 1, mode == Mode::kAuto);
    EXPECT_GT(report.pages.requested, 0);
    EXPECT_GT(report.faults.count(), 0);
    EXPECT_GE(report.faults.percentile(0.99), report.faults.percentile(0.5));
    EXPECT_GT(report.faults.blocked, 0ns);
    EXPECT_EQ(report.bytes.payload, trip.received.bytes.payload);
    const PhaseTimes& phases = report.phases;
    EXPECT_EQ(phases.setup + phases.precopy + phases.handover + phases.postcopy, report.total);
  }
}

TEST_P(EveryKind, PagesThatTheWorkloadWritesOrDiscardsAreNotRefilled) {
  const auto [kind, mode] = GetParam();
  const Memory from(8 * kMiB, kind);
  const Memory to(8 * kMiB, kind);
  if (to.bytes().empty()) GTEST_SKIP() << "the kernel has too few hugetlb pages";
  fill(from.bytes());
  std::vector expected(from.bytes().begin(), from.bytes().end());
  Trip trip(mode);
  trip.never_converge();
  trip.source.regions = {{"ram", from.bytes()}};
  trip.places = {{.memory = to.bytes()}};
  trip.send_options.max_bandwidth = 50 * kMiB;
  trip.destination.resume = [&] {
    std::mt19937 random(1);
    for (int step = 0; step < (to.is_huge() ? 2 : 400); ++step) {
      const std::size_t at = random() % (expected.size() / to.granule()) * to.granule();
      if (step % 3 != 2) {
        to.discard(at, to.granule());
        std::memset(&expected[at], 0, to.granule());
      }
      if (step % 3 != 0) to.bytes()[at + 1] = expected[at + 1] = std::byte{0x77};
    }
  };
  ASSERT_TRUE(trip.succeeds());
  EXPECT_TRUE(same(to.bytes(), expected));
}

TEST_P(EveryKind, ARegionMayBeSeveralMappingsOrBecomeSo) {
  const auto [kind, mode] = GetParam();
  const Memory from(8 * kMiB, kind);
  const Memory to(8 * kMiB, kind);
  if (to.bytes().empty()) GTEST_SKIP() << "the kernel has too few hugetlb pages";
  fill(from.bytes());
  Trip trip(mode);
  trip.never_converge();
  trip.source.regions = {{"ram", from.bytes()}};
  trip.places = {{.memory = to.bytes()}};
  ASSERT_EQ(madvise(&to.bytes()[to.granule()], to.granule(), MADV_DONTDUMP), 0);
  trip.destination.load_state = [&](auto) {
    EXPECT_EQ(mprotect(to.bytes().last(to.granule()).data(), to.granule(), PROT_READ), 0);
    return Result<>();
  };
  ASSERT_TRUE(trip.succeeds());
  EXPECT_EQ(trip.sent.mode, Mode::kPostcopy);
  EXPECT_TRUE(same(to.bytes(), from.bytes()));
}

TEST_F(Postcopy, AFaultDoesNotWaitForTheStreamEvenBeforeTheCommit) {
  Trip trip(Mode::kPostcopy);
  trip.send_options.max_bandwidth = 1;  // The stream would take for ever.
  const auto half = [](const Memory& memory, int which) {
    return memory.bytes().subspan(which * 2 * kMiB, 2 * kMiB);
  };
  trip.destination.load_state = [&](auto) {
    EXPECT_TRUE(same(half(trip.to, 1), half(trip.from, 1)));
    return Result<>();
  };
  trip.destination.resume = [&] { EXPECT_TRUE(same(half(trip.to, 0), half(trip.from, 0))); };
  ASSERT_TRUE(trip.succeeds());
  EXPECT_EQ(trip.sent.pages.requested, 4 * kMiB / kPage);
  EXPECT_EQ(trip.sent.bytes.payload, 4 * kMiB);
}

TEST_F(Postcopy, ZeroPagesAndHolesCostNoTransfer) {
  const Memory from(64 * kMiB, Kind::kMemfd);
  const Memory to(64 * kMiB);
  std::memset(from.bytes().data(), 0, 4 * kMiB);
  fill(from.bytes().last(3 * kPage));
  const std::uint64_t allocated = allocated_bytes(from.fd());
  Trip trip(Mode::kPostcopy);
  trip.source.regions = {{"empty", {}}, {"ram", from.bytes()}};
  trip.places = {{}, {.memory = to.bytes()}};
  trip.destination.resume = [&] {
    for (std::size_t at = 60 * kMiB; at != 0; at -= kMiB) EXPECT_EQ(to.bytes()[at], std::byte{});
  };
  ASSERT_TRUE(trip.succeeds());
  EXPECT_EQ(trip.sent.bytes.payload, 3 * kPage);
  EXPECT_EQ(allocated_bytes(from.fd()), allocated);
  EXPECT_TRUE(same(to.bytes(), from.bytes()));
}

std::uint64_t huge_kib_at(const void* address) {
  std::ifstream areas("/proc/self/smaps");
  bool is_ours = false;
  for (std::string line; std::getline(areas, line);) {
    void* start = nullptr;
    void* end = nullptr;
    if (std::sscanf(line.c_str(), "%p-%p", &start, &end) == 2)
      is_ours = start <= address && address < end;
    if (is_ours && line.starts_with("AnonHugePages:")) return std::stoull(line.substr(14));
  }
  return 0;
}

TEST_F(Postcopy, TheStreamKeepsHugePages) {
  if (!kernel::has_page_moves() || kDevice == Device::kSystem ||
      !kernel::has_transparent_huge_pages()) {
    GTEST_SKIP() << "the kernel cannot move huge pages, or the device pins them";
  }
  const Memory from(32 * kMiB);
  const Memory padded(34 * kMiB);
  const std::span to = padded.bytes().subspan(
      -reinterpret_cast<std::uintptr_t>(padded.bytes().data()) % (2 * kMiB), 32 * kMiB);
  fill(from.bytes());
  Trip trip(Mode::kPostcopy);
  trip.source.regions = {{"ram", from.bytes()}};
  trip.places = {{.memory = to}};
  ASSERT_TRUE(trip.succeeds());
  EXPECT_TRUE(same(to, from.bytes()));
  EXPECT_GE(huge_kib_at(to.data()), 16 << 10);  // The kernel may be short of some.
}

TEST_F(Postcopy, AHugePageForItsNeighbourDoesNotFillASmallRegion) {
  const Memory padded(4 * kMiB);
  const std::span huge_page = padded.bytes().subspan(
      -reinterpret_cast<std::uintptr_t>(padded.bytes().data()) % (2 * kMiB), 2 * kMiB);
  madvise(huge_page.data(), huge_page.size(), MADV_HUGEPAGE);
  Trip trip(Mode::kPostcopy);
  trip.source.regions = {{"ram", trip.from.bytes().first(kMiB)}};
  trip.places = {{.memory = huge_page.first(kMiB)}};
  // The region has been emptied by now, and is not yet watched.
  trip.source.pause = [&] { return huge_page.back() = std::byte{1}, Result<>(); };
  ASSERT_TRUE(trip.succeeds());
  EXPECT_TRUE(same(huge_page.first(kMiB), trip.from.bytes().first(kMiB)));
}

TEST_F(Postcopy, ACancelAfterTheCommitDoesNotCostTheWorkload) {
  Trip trip(Mode::kPostcopy);
  trip.send_options.max_bandwidth = 40 * kMiB;
  trip.destination.resume = [&] {
    trip.cancel_sender.request_stop();
    trip.cancel_receiver.request_stop();
  };
  ASSERT_TRUE(trip.succeeds());
  EXPECT_TRUE(same(trip.to.bytes(), trip.from.bytes()));
}

TEST_F(Postcopy, AFailedLoadLeavesTheSourceRunningAndTheMemoryUnwatched) {
  Trip trip(Mode::kPostcopy);
  trip.destination.load_state = [](auto) { return fail(ErrorCode::kApplication, "no luck"); };
  trip.run();
  EXPECT_TRUE(ended(trip.sent, Status::kFailed, ErrorCode::kPeerFailed, "no luck"));
  EXPECT_TRUE(trip.source_carries_on());
  EXPECT_EQ(trip.to.bytes()[0], std::byte{});
}

// Each spoils postcopy in its own way, and names the words of the remedy.
const std::vector<std::pair<std::function<void(Trip&)>, std::string_view>> kObstacles{
    {[](Trip& trip) { trip.receive_options.mode = Mode::kPrecopy; }, "set it to auto"},
    {[](Trip& trip) {
       trip.source.regions[0].memory = trip.from.bytes().first(100);
       trip.places[0].memory = trip.to.bytes().first(100);
     },
     "align it"},
    {[](Trip& trip) {
       trip.source.regions[0].memory = trip.from.bytes().first(kPage);
       trip.places[0].memory = trip.to.bytes().subspan(8, kPage);
     },
     "align it"},
    {[](Trip& trip) {
       const UniqueFd file(memfd_create("test", MFD_CLOEXEC));
       ASSERT_EQ(ftruncate(file.get(), 4 * kMiB), 0);
       ASSERT_NE(mmap(trip.to.bytes().data(), 4 * kMiB, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_FIXED, file.get(), 0),
                 MAP_FAILED);
     },
     "map it so"},
    {[](Trip& trip) {  // The sanitizers turn the C library's mlock into nothing.
       ASSERT_EQ(syscall(SYS_mlock, &trip.to.bytes()[kMiB], kPage), 0);
     },
     "lock it only afterwards"}};

TEST_F(Postcopy, WhereItCannotWorkIsRefusedBeforeThePause) {
  for (const auto& [spoil, remedy] : kObstacles) {
    Trip trip(Mode::kPostcopy);
    spoil(trip);
    trip.run();
    EXPECT_EQ(trip.sent.status, Status::kFailed);
    EXPECT_THAT(message_of(trip.sent), testing::HasSubstr(remedy));
    EXPECT_EQ(trip.pauses, 0);
  }
}

TEST_F(Postcopy, WhereItCannotWorkAutoKeepsToPrecopyAndSaysWhy) {
  for (const auto& [spoil, remedy] : kObstacles) {
    Trip trip(Mode::kAuto);
    spoil(trip);
    std::string notices;
    trip.send_options.on_log = [&](const std::string& text) { notices += text; };
    ASSERT_TRUE(trip.succeeds());
    EXPECT_EQ(trip.sent.mode, Mode::kPrecopy);
    EXPECT_THAT(notices, testing::HasSubstr(remedy));
  }
}

TEST(Throttle, SlowsTheWorkloadStepByStepAndIsLifted) {
  Trip trip;
  trip.never_converge();
  std::vector<double> shares;
  trip.source.throttle = [&](double share) { shares.push_back(share); };
  trip.source.collect_dirty = [&](std::size_t, std::span<std::uint64_t> bitmap) {
    if (shares.size() < 3) std::ranges::fill(bitmap, ~0ULL);
    return Result<>();
  };
  ASSERT_TRUE(trip.succeeds());
  EXPECT_THAT(shares, testing::ElementsAre(0.5, 0.25, 0.125, 1));
  EXPECT_EQ(trip.sent.mode, Mode::kPrecopy);
}

}  // namespace
}  // namespace verbena::test
