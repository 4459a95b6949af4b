// Changing a migration while it runs. A limit of one byte a second holds it still, so no test needs
// to measure a speed.

#include <thread>

#include "migration/trip.hpp"

namespace verbena::test {
namespace {

struct SteeredTrip : Trip {
  explicit SteeredTrip(Mode mode = Mode::kPrecopy) : Trip(mode) {
    send_options.steering = steering;
    send_options.on_log = [this](const std::string& line) { log.push_back(line); };
  }

  Steering steering;
  std::vector<std::string> log;
  // A migration that does not heed the steering would stand still for days.
  std::promise<void> end;
  std::jthread watchdog{[this](const std::stop_token& stop) {
    const std::stop_callback on_stop(stop, [this] { end.set_value(); });
    if (end.get_future().wait_for(2min) == std::future_status::timeout) {
      ADD_FAILURE() << "the migration is stuck";
      cancel_sender.request_stop();
    }
  }};
};

TEST(Steered, AnotherThreadLiftsTheBandwidthLimit) {
  SteeredTrip trip;
  trip.send_options.max_bandwidth = 1;
  std::jthread lifter;
  trip.send_options.on_progress = [&](const Progress& progress) {
    if (lifter.joinable()) return;
    EXPECT_EQ(progress.payload, 0);
    lifter = std::jthread([&] { trip.steering.set_max_bandwidth(0); });
  };
  ASSERT_TRUE(trip.succeeds());
  EXPECT_TRUE(lifter.joinable());
  EXPECT_TRUE(same(trip.to.bytes(), trip.from.bytes()));
}

TEST(Steered, ANewBandwidthLimitHoldsTheNextRoundUntilItIsRaised) {
  SteeredTrip trip;
  trip.source.tracking = Tracking::kBitmap;
  int scans = 0;
  trip.source.collect_dirty = [&](std::size_t, std::span<std::uint64_t> bitmap) {
    if (++scans != 2) return Result<>();
    fill(trip.from.bytes(), 2);
    std::ranges::fill(bitmap, ~std::uint64_t{0});
    trip.steering.set_max_bandwidth(1);
    return Result<>();
  };
  int updates_while_held = 0;
  trip.send_options.on_progress = [&](const Progress& progress) {
    if (progress.round != 2 || updates_while_held == 3) return;
    EXPECT_EQ(progress.round_done, 0);
    if (++updates_while_held == 3) trip.steering.set_max_bandwidth(1000 * kMiB);
  };
  ASSERT_TRUE(trip.succeeds());
  EXPECT_EQ(updates_while_held, 3);
  EXPECT_TRUE(same(trip.to.bytes(), trip.from.bytes()));
}

TEST(Steered, TheBandwidthLimitOfTheStateChangesInThePause) {
  SteeredTrip trip;
  std::atomic<bool> is_lifted = false;
  std::jthread lifter;
  trip.source.save_state = [&] {
    trip.steering.set_max_bandwidth(1);
    lifter = std::jthread([&] {
      std::this_thread::sleep_for(200ms);
      is_lifted = true;
      trip.steering.set_max_bandwidth(0);
    });
    return std::vector<std::byte>(kMiB);
  };
  trip.destination.load_state = [&](std::span<const std::byte> state) {
    EXPECT_TRUE(is_lifted);
    EXPECT_EQ(state.size(), kMiB);
    return Result<>();
  };
  EXPECT_TRUE(trip.succeeds());
}

TEST(Steered, MoreDowntimeEndsAMigrationThatDoesNotConverge) {
  SteeredTrip trip;
  trip.never_converge();
  int scans = 0;
  trip.source.collect_dirty = [&, dirty_all = trip.source.collect_dirty](auto region, auto bitmap) {
    if (++scans == 5) trip.steering.set_max_downtime(1h);
    return dirty_all(region, bitmap);
  };
  ASSERT_TRUE(trip.succeeds());
  EXPECT_EQ(trip.sent.rounds, 5);  // Four beside the workload, and one in the pause.
}

TEST(Steered, LessDowntimeIsKeptToAndPrecopyNeverSwitchesUnasked) {
  SteeredTrip trip;
  trip.never_converge();
  trip.receive_options.mode = Mode::kAuto;
  trip.send_options.max_downtime = 1h;
  trip.send_options.max_bandwidth = 40 * kMiB;
  trip.send_options.timeout = 1s;
  trip.destination.place = [&](auto) { return trip.steering.set_max_downtime(1ms), trip.places; };
  trip.run();
  EXPECT_TRUE(ended(trip.sent, Status::kFailed, ErrorCode::kNotConverging, "not 1 ms"));
  EXPECT_EQ(trip.pauses, 0);
}

TEST(Steered, TheLogSaysOnceWhyItCannotSwitchButOnlyIfAsked) {
  for (const bool asks : {false, true}) {
    SteeredTrip trip;
    trip.send_options.max_bandwidth = 100 * kMiB;  // For many offers, and so many looks.
    if (asks) trip.steering.start_postcopy();
    ASSERT_TRUE(trip.succeeds());
    EXPECT_EQ(trip.sent.mode, Mode::kPrecopy);
    ASSERT_EQ(trip.log.size(), asks ? 1 : 0);
    if (!asks) continue;
    EXPECT_EQ(trip.log[0],
              "cannot switch to postcopy, so precopy goes on: the receiver's mode is precopy; set "
              "it to auto");
  }
}

using SteeredPostcopy = WithPostcopy<testing::Test>;

TEST_F(SteeredPostcopy, AskedBeforeTheStartItRunsNoRoundOfPrecopy) {
  SteeredTrip trip(Mode::kAuto);
  trip.steering.start_postcopy();
  ASSERT_TRUE(trip.succeeds());
  EXPECT_EQ(trip.received.mode, Mode::kPostcopy);
  EXPECT_EQ(trip.sent.rounds, 1);
  EXPECT_TRUE(same(trip.to.bytes(), trip.from.bytes()));
}

TEST_F(SteeredPostcopy, ItEndsAMigrationThatDoesNotConverge) {
  SteeredTrip trip;
  trip.never_converge();
  trip.receive_options.mode = Mode::kAuto;
  int scans = 0;
  trip.source.collect_dirty = [&, dirty_all = trip.source.collect_dirty](auto region, auto bitmap) {
    if (++scans == 4) trip.steering.start_postcopy();
    return dirty_all(region, bitmap);
  };
  ASSERT_TRUE(trip.succeeds());
  EXPECT_EQ(trip.sent.mode, Mode::kPostcopy);
  EXPECT_EQ(trip.sent.rounds, 4);
  EXPECT_TRUE(same(trip.to.bytes(), trip.from.bytes()));
}

TEST_F(SteeredPostcopy, TheBandwidthLimitOfItsStreamChanges) {
  SteeredTrip trip(Mode::kPostcopy);
  trip.send_options.max_bandwidth = 1;
  bool is_lifted = false;
  trip.send_options.on_progress = [&](const Progress& progress) {
    if (std::exchange(is_lifted, true)) return;
    EXPECT_EQ(progress.payload, 0);
    trip.steering.set_max_bandwidth(0);
  };
  ASSERT_TRUE(trip.succeeds());
  EXPECT_TRUE(is_lifted);
  EXPECT_TRUE(same(trip.to.bytes(), trip.from.bytes()));
}

// Asks for postcopy once the first round has moved so much, after a last change to the memory.
void switch_within_first_round(SteeredTrip& trip, std::uint64_t bytes,
                               const std::function<void()>& change_memory) {
  trip.receive_options.mode = Mode::kAuto;
  trip.send_options.max_bandwidth = std::max(50 * kPage, bytes);
  trip.send_options.on_progress = [&trip, bytes, change_memory,
                                   has_asked = false](const Progress& progress) mutable {
    if (progress.payload < bytes || std::exchange(has_asked, true)) return;
    change_memory();
    trip.steering.start_postcopy();
  };
}

TEST_F(SteeredPostcopy, VerifyFindsAnUntrackedWriteToTheRoundThatWasCutShort) {
  SteeredTrip trip;
  trip.send_options.verify = true;
  // A huge page's worth that has moved only in part would be sent again in any case.
  const Memory from(64 * kMiB);
  const Memory to(64 * kMiB);
  fill(from.bytes());
  trip.source.regions = {{"ram", from.bytes()}};
  trip.places = {{.memory = to.bytes()}};
  switch_within_first_round(trip, 4 * kMiB, [&] { fill(from.bytes().first(kPage), 2); });
  trip.source.pause = [&] { return trip.steering.set_max_bandwidth(0), Result<>(); };
  ASSERT_TRUE(trip.succeeds());
  EXPECT_EQ(trip.sent.mode, Mode::kPostcopy);
  EXPECT_EQ(trip.sent.verification.mismatched, 1);
  EXPECT_TRUE(same(to.bytes(), from.bytes()));
}

using SteeredLive = EveryTracker;
INSTANTIATE_TEST_SUITE_P(Each, SteeredLive, SteeredLive::cases(), SteeredLive::name);

TEST_P(SteeredLive, ASwitchCutsTheFirstRoundShortIfTheRegionAllowsPostcopy) {
  if (!kernel::has_userfaultfd()) GTEST_SKIP() << "the kernel forbids userfaultfd";
  const Memory target(memory.bytes().size(), memory.is_huge() ? Kind::kHugetlb : Kind::kAnonymous);
  if (target.bytes().empty()) GTEST_SKIP() << "the kernel has too few hugetlb pages";
  fill(target.bytes(), 99);
  SteeredTrip trip;
  trip.source = workload->as_source(tracking);
  trip.places = {{.memory = target.bytes().last(workload->region().size())}};
  trip.send_options.max_downtime = 1h;
  const auto work = [&] {
    for (int step = 0; step < 200; ++step) workload->step();
  };
  switch_within_first_round(trip, 1, work);
  trip.source.pause = [&] { return work(), trip.steering.set_max_bandwidth(0), Result<>(); };
  std::string refusal;
  trip.send_options.on_log = [&](const std::string& line) {
    if (!line.starts_with("cannot switch")) return;
    refusal = line;
    trip.steering.set_max_bandwidth(0);
  };

  ASSERT_TRUE(trip.succeeds());
  EXPECT_TRUE(same(trip.places[0].memory, workload->region()));
  if (std::get<bool>(GetParam())) {
    EXPECT_EQ(trip.received.mode, Mode::kPostcopy);
    ASSERT_EQ(trip.sent.history.size(), 2);
    EXPECT_LT(trip.sent.history[0].dirty, workload->region().size() / 2);
  } else {
    EXPECT_EQ(trip.received.mode, Mode::kPrecopy);
    EXPECT_THAT(refusal, testing::HasSubstr("page boundaries"));
  }
}

}  // namespace
}  // namespace verbena::test
