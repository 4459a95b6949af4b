#include <thread>

#include "migration/relay.hpp"

namespace verbena::test {
namespace {

using Live = EveryTracker;
INSTANTIATE_TEST_SUITE_P(Each, Live, Live::cases(), Live::name);

// Repeats a step on a thread until the source pauses, or to the end of the test.
class Running {
 public:
  Running(Trip& trip, const std::function<void()>& step)
      : thread_([step](const std::stop_token& stop) {
          while (!stop.stop_requested()) step();
        }) {
    trip.source.pause = [this, &trip] {
      thread_ = {};
      ++trip.pauses;
      return Result<>();
    };
  }

 private:
  std::jthread thread_;
};

TEST_P(Live, ArrivesAsItWasWhenPaused) {
  const Memory target(memory.bytes().size(), memory.is_huge() ? Kind::kHugetlb : Kind::kAnonymous);
  if (target.bytes().empty()) GTEST_SKIP() << "the kernel has too few hugetlb pages";
  fill(target.bytes(), 99);
  Trip trip;
  trip.source = workload->as_source(tracking);
  trip.places = {{.memory = target.bytes().last(workload->region().size())}};
  trip.send_options.max_bandwidth = 200 * kMiB;
  trip.send_options.max_downtime = 10s;
  trip.send_options.pin_all = std::get<Kind>(GetParam()) == Kind::kShared;
  // Some steps come at the last moment, whatever the scheduler does.
  trip.source.save_state = [&] {
    for (int step = 0; step < 200; ++step) workload->step();
    return std::vector<std::byte>();
  };
  const Running running(trip, [&] {
    workload->step();
    std::this_thread::sleep_for(20us);
  });

  ASSERT_TRUE(trip.succeeds());
  EXPECT_TRUE(same(trip.places[0].memory, workload->region()));
  EXPECT_GE(trip.sent.rounds, 2);
  EXPECT_EQ(trip.sent.rounds, trip.received.rounds);
  EXPECT_GT(trip.sent.pages.zero, 0);
}

TEST(Rounds, AWorkloadThatNeverConvergesEndsAtTheTimeOutUnpaused) {
  Trip trip;
  trip.never_converge();
  trip.send_options.max_bandwidth = 40 * kMiB;
  trip.send_options.timeout = 1s;
  trip.run();
  EXPECT_TRUE(ended(trip.sent, Status::kFailed, ErrorCode::kNotConverging, "dirty rate"));
  EXPECT_TRUE(ended(trip.received, Status::kFailed, ErrorCode::kPeerFailed, "not converging"));
  EXPECT_EQ(trip.pauses, 0);
}

// Dirties a page in each round, and says what the log was at the pause.
std::string migrate_barely_running(Trip& trip, std::chrono::milliseconds scan) {
  trip.source.tracking = Tracking::kBitmap;
  trip.source.collect_dirty = [scan](std::size_t, std::span<std::uint64_t> bitmap) {
    return std::this_thread::sleep_for(scan), bitmap[0] = 0b101, Result<>();
  };
  trip.send_options.max_downtime = 10ms;
  std::string log;
  std::string log_at_pause;
  trip.send_options.on_log = [&](const std::string& line) { log += line; };
  trip.source.pause = [&] { return log_at_pause = log, Result<>(); };
  EXPECT_TRUE(trip.succeeds());
  EXPECT_EQ(trip.sent.mode, Mode::kPrecopy);
  return log_at_pause;
}

TEST(Rounds, AScanThatAloneExceedsTheLimitIsNamedAndNoReasonToFail) {
  for (const Mode mode : {Mode::kPrecopy, Mode::kAuto}) {
    Trip trip(mode);
    EXPECT_THAT(migrate_barely_running(trip, 100ms), testing::HasSubstr("not 10 ms"));
  }
}

TEST(Rounds, NorAreRoundTripsThatDo) {
  RelayedTrip trip(Mode::kPrecopy);
  trip.source.regions[0].memory = trip.from.bytes().first(16 * kPage);
  trip.places[0].memory = trip.to.bytes().first(16 * kPage);
  trip.tap = [](Relay::Passage&) { std::this_thread::sleep_for(5ms); };
  EXPECT_THAT(migrate_barely_running(trip, 0ms), testing::HasSubstr("go to round trips"));
}

TEST(Rounds, ASlowMigrationOutlastsTheTimeOutAndShowsProgress) {
  Trip trip;
  trip.send_options.max_bandwidth = 3 * kMiB;
  trip.send_options.timeout = trip.receive_options.timeout = 1s;
  std::vector<Progress> at_source;
  std::vector<Progress> at_destination;
  trip.send_options.on_progress = [&](const Progress& now) { at_source.push_back(now); };
  trip.receive_options.on_progress = [&](const Progress& now) { at_destination.push_back(now); };
  ASSERT_TRUE(trip.succeeds());
  EXPECT_GE(trip.sent.total, 1333ms);
  for (const std::vector<Progress>& shown : {at_source, at_destination}) {
    ASSERT_GE(shown.size(), 2);
    EXPECT_TRUE(std::ranges::is_sorted(shown, {}, &Progress::round_done));
    EXPECT_EQ(shown.back().round, 1);
    EXPECT_EQ(shown.back().round_size, 4 * kMiB);
    EXPECT_GT(shown.back().rate, 0);
  }
}

TEST(Rounds, TheCallersBitmapAddsWritesThatProtectionCannotSee) {
  const Memory memory(4 * kMiB, Kind::kMemfd);
  Trip trip;
  trip.source.regions = {{"ram", memory.bytes()}};
  trip.source.tracking = Tracking::kAuto;
  trip.source.collect_dirty = [&](std::size_t, std::span<std::uint64_t> bitmap) {
    if (trip.pauses != 0 && pwrite(memory.fd(), "DMA", 3, static_cast<off_t>(5 * kPage)) == 3) {
      bitmap[0] = 1 << 5;
    }
    return Result<>();
  };
  ASSERT_TRUE(trip.succeeds());
  EXPECT_EQ(trip.sent.pages.normal, 1);
  EXPECT_TRUE(same(trip.to.bytes(), memory.bytes()));
}

TEST(Rounds, ScatteredPagesAreSentOnceMoreAndNoOthers) {
  if (!kernel::has_write_protection()) GTEST_SKIP() << "no write protection";
  Trip trip;
  trip.source.tracking = Tracking::kAuto;
  trip.source.writes_only_in_user_mode = true;
  trip.source.pause = [&] {
    for (std::size_t at = 0; at < 4 * kMiB; at += 2 * kPage)
      fill(trip.from.bytes().subspan(at, 9), 2);
    return Result<>();
  };
  ASSERT_TRUE(trip.succeeds());
  EXPECT_EQ(trip.sent.bytes.payload, 6 * kMiB);
  EXPECT_TRUE(same(trip.to.bytes(), trip.from.bytes()));
}

}  // namespace
}  // namespace verbena::test
