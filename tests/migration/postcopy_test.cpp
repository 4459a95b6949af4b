// Postcopy on a link that holds. resume_test.cpp breaks it.

#include <sys/syscall.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <map>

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
    // The histogram and the sum are kept apart, and a bucket is an eighth of its limit wide.
    std::chrono::nanoseconds at_most{};
    for (const auto& bucket : report.faults.histogram) at_most += bucket.below * bucket.count;
    EXPECT_LE(report.faults.blocked, at_most);
    EXPECT_GE(report.faults.blocked, at_most * 7 / 8 - 128ns * report.faults.count());
    EXPECT_EQ(report.bytes.payload, trip.received.bytes.payload);
  }
}

TEST_F(Postcopy, EachHooksTimeCountsInItsOwnPhase) {
  Trip trip(Mode::kAuto);
  trip.never_converge();
  trip.send_options.max_bandwidth = 40 * kMiB;  // 100 ms for a round, and for postcopy.
  trip.destination.place = [&](auto) { return std::this_thread::sleep_for(150ms), trip.places; };
  trip.destination.load_state = [](auto) { return std::this_thread::sleep_for(250ms), Result<>(); };
  const auto began = std::chrono::steady_clock::now();
  ASSERT_TRUE(trip.succeeds());
  const auto took = std::chrono::steady_clock::now() - began;
  for (const PhaseTimes& phases : {trip.sent.phases, trip.received.phases}) {
    EXPECT_GE(phases.setup, 150ms);
    EXPECT_GE(phases.precopy, 50ms);
    EXPECT_GE(phases.handover, 250ms);
    EXPECT_GE(phases.postcopy, 50ms);
    EXPECT_LE(phases.setup + phases.precopy + phases.handover + phases.postcopy, took);
  }
}

TEST(Faults, APercentileIsTheLimitOfTheBucketThatHoldsIt) {
  const Faults faults{.histogram = {{10us, 50}, {20us, 48}, {90us, 2}}};
  EXPECT_EQ(faults.percentile(0.5), 10us);
  EXPECT_EQ(faults.percentile(0.51), 20us);
  EXPECT_EQ(faults.percentile(0.99), 90us);
}

TEST_F(Postcopy, SharedMemoryKeepsItsDataThroughDontneedAndLosesItToRemove) {
  for (const Kind kind : {Kind::kShared, Kind::kMemfd}) {
    const Memory to(4 * kMiB, kind);
    Trip trip(Mode::kPostcopy);
    trip.places = {{.memory = to.bytes()}};
    trip.send_options.max_bandwidth = 1;  // Pages come only when they are touched.
    std::vector expected(trip.from.bytes().begin(), trip.from.bytes().end());
    trip.destination.resume = [&] {
      std::vector<std::jthread> threads;
      threads.reserve(4);
      for (std::size_t quarter = 0; quarter < 4; ++quarter) {
        threads.emplace_back([&, quarter] {
          for (std::size_t at = quarter * kMiB; at < (quarter + 1) * kMiB; at += 4 * kPage) {
            const bool removes = (at / (4 * kPage) + quarter) % 2 == 0;
            EXPECT_EQ(madvise(&to.bytes()[at], 3 * kPage, removes ? MADV_REMOVE : MADV_DONTNEED),
                      0);
            if (removes) std::memset(&expected[at], 0, 3 * kPage);
            for (std::size_t page = 0; page < 4; ++page) touch(&to.bytes()[at + page * kPage]);
          }
        });
      }
    };
    ASSERT_TRUE(trip.succeeds());
    EXPECT_TRUE(same(to.bytes(), expected));
  }
}

TEST_F(Postcopy, SharedMemoryKeepsItsDataBehindAGuardAndPrivateMemoryLosesIt) {
  if (!kernel::shows_guard_pages()) GTEST_SKIP() << "the kernel does not show guard pages";
  for (const Kind kind : {Kind::kShared, Kind::kMemfd, Kind::kAnonymous}) {
    const Memory to(4 * kMiB, kind);
    Trip trip(Mode::kPostcopy);
    trip.places = {{.memory = to.bytes()}};
    std::byte* const guard = &to.bytes()[kMiB];
    trip.destination.load_state = [&](auto) {
      EXPECT_EQ(madvise(guard, 3 * kPage, kernel::kInstallGuard), 0);
      return Result<>();
    };
    ASSERT_TRUE(trip.succeeds());
    ASSERT_EQ(madvise(guard, 3 * kPage, kernel::kRemoveGuard), 0);
    if (kind == Kind::kAnonymous) std::memset(&trip.from.bytes()[kMiB], 0, 3 * kPage);
    EXPECT_TRUE(same(to.bytes(), trip.from.bytes()));
  }
}

TEST_F(Postcopy, APageThatAnotherMappingCreatesIsReportedAndNotPassedOver) {
  const Memory to(4 * kMiB, Kind::kMemfd);
  Trip trip(Mode::kPostcopy);
  trip.places = {{.memory = to.bytes()}};
  trip.destination.load_state = [&](auto) {
    EXPECT_EQ(pwrite(to.fd(), "x", 1, kMiB), 1);
    return Result<>();
  };
  trip.run();
  EXPECT_TRUE(
      ended(trip.received, Status::kIncomplete, ErrorCode::kApplication, "another mapping"));
  EXPECT_EQ(trip.received.pages.missing, 1);
  EXPECT_TRUE(ended(trip.sent, Status::kInDoubt, ErrorCode::kPeerFailed, "another mapping"));
}

TEST_F(Postcopy, AReadBeforeTheRegionsAreWatchedCostsNoPage) {
  if (!kernel::has_asynchronous_protection()) GTEST_SKIP() << "the kernel lacks PAGEMAP_SCAN";
  for (const Kind kind : {Kind::kAnonymous, Kind::kShared}) {
    const Memory to(4 * kMiB, kind);
    Trip trip(Mode::kPostcopy);
    trip.places = {{.memory = to.bytes()}};
    trip.source.pause = [&] { return touch(&to.bytes()[kMiB]), Result<>(); };
    ASSERT_TRUE(trip.succeeds());
    EXPECT_TRUE(same(to.bytes(), trip.from.bytes()));
  }
}

// The names of the engine's threads, each with whether it blocks the signals that a program uses.
std::map<std::string, bool> engines_threads() {
  std::map<std::string, bool> threads;
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    std::ifstream status(task.path() / "status");
    std::string name;
    for (std::string word; status >> word;) {
      if (word == "Name:") status >> name;
      if (word != "SigBlk:" || !name.starts_with("verbena")) continue;
      std::uint64_t blocked = 0;
      status >> std::hex >> blocked;
      for (const int signal : {SIGINT, SIGALRM, SIGPROF, SIGUSR1, SIGRTMAX - 1}) {
        threads.try_emplace(name, true).first->second &= (blocked >> (signal - 1) & 1) != 0;
      }
    }
  }
  return threads;
}

TEST_F(Postcopy, ItsThreadsAreThereBeforeThePauseAndTakeNoSignal) {
  Trip trip(Mode::kPostcopy);
  trip.send_options.key = trip.receive_options.key = Key::generate().value();
  trip.source.pause = [&] {
    // Each names itself when it first runs.
    const auto deadline = std::chrono::steady_clock::now() + 20s;
    for (const char* job : {"beat", "lane", "faults", "outage", "postcpy", "encode"}) {
      const std::string name = std::string("verbena-") + job;
      while (!engines_threads().contains(name) && std::chrono::steady_clock::now() < deadline) {
      }
      EXPECT_TRUE(engines_threads()[name]) << name;
    }
    return Result<>();
  };
  // The application's own thread takes them in its hooks.
  const auto takes_signals = [] {
    sigset_t blocked;
    pthread_sigmask(SIG_BLOCK, nullptr, &blocked);
    EXPECT_EQ(sigismember(&blocked, SIGPROF), 0);
    return Result<>();
  };
  trip.destination.load_state = [&](auto) { return takes_signals(); };
  trip.destination.resume = takes_signals;
  EXPECT_TRUE(trip.succeeds());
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
  EXPECT_GE(areas_in(to).huge_kib, 16 << 10);  // The kernel may be short of some.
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
