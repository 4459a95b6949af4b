// Links that break, in each phase.

#include "migration/relay.hpp"
#include "migration/trip.hpp"

namespace verbena::test {
namespace {

using Resume = WithPostcopy<testing::Test>;

TEST_F(Resume, InMidStreamSendsAgainOnlyWhatWasInFlight) {
  for (const Mode mode : {Mode::kPrecopy, Mode::kPostcopy}) {
    RelayedTrip trip(mode);
    trip.send_options.max_bandwidth = 8 * kMiB;
    trip.send_options.on_progress = [&](const Progress& now) {
      if (now.round_done > kMiB) trip.cut_once();
    };
    ASSERT_TRUE(trip.succeeds());
    EXPECT_TRUE(same(trip.to.bytes(), trip.from.bytes()));
    EXPECT_EQ(trip.pauses, 1);
    EXPECT_EQ(trip.sent.reconnections, 1);
    EXPECT_EQ(trip.received.reconnections, 1);
    EXPECT_LE(trip.received.bytes.payload, 4 * kMiB + trip.sent.bytes.resent);
    EXPECT_LT(trip.sent.bytes.resent, 3 * kMiB);
  }
}

TEST_F(Resume, BeforeTheCommitTheSourceRunsOnAndALaterAttemptCarriesItsChanges) {
  for (const Mode mode : {Mode::kPrecopy, Mode::kAuto, Mode::kPostcopy}) {
    RelayedTrip trip(mode);
    trip.never_converge();
    if (mode == Mode::kPrecopy) trip.send_options.max_downtime = 1h;
    trip.source.resume = [&] { fill(trip.from.bytes(), ++trip.resumes_at_source + 1); };
    trip.source.save_state = [&] { return std::vector<std::byte>(trip.pauses); };
    std::vector<std::size_t> states;
    trip.destination.load_state = [&](std::span<const std::byte> state) {
      states.push_back(state.size());
      touch(trip.to.bytes().data());
      trip.cut_once();
      touch(&trip.to.bytes()[3 * kMiB]);
      return Result<>();
    };
    ASSERT_TRUE(trip.succeeds());
    EXPECT_THAT(states, testing::ElementsAre(1, 2));
    EXPECT_EQ(trip.resumes_at_source, 1);
    EXPECT_EQ(trip.resumes_at_destination, 1);
    EXPECT_TRUE(same(trip.to.bytes(), trip.from.bytes()));
  }
}

TEST_F(Resume, AfterTheCommitSettlesTheDoubtWhileThreadsWait) {
  for (const Mode mode : {Mode::kPrecopy, Mode::kPostcopy}) {
    RelayedTrip trip(mode);
    trip.send_options.max_bandwidth = 20 * kMiB;
    trip.destination.resume = [&] {
      trip.cut_once();
      EXPECT_TRUE(same(trip.to.bytes(), trip.from.bytes()));
    };
    ASSERT_TRUE(trip.succeeds());
    EXPECT_EQ(trip.resumes_at_source, 0);
  }
}

TEST_F(Resume, AnOutageInPostcopyIsToldAndCanEndAtANewAddress) {
  RelayedTrip trip(Mode::kPostcopy, 1s);
  trip.send_options.max_bandwidth = 4 * kMiB;
  const std::string elsewhere = Receiver::listen("127.0.0.1:0", trip.receive_options)->address();
  std::vector<std::uint64_t> missing;
  trip.receive_options.on_outage = [&](const Outage& outage) {
    missing.push_back(outage.missing_pages);
    return std::optional(elsewhere);
  };
  int calls = 0;
  trip.send_options.on_outage = [&](const Outage&) { return ++calls == 1 ? "" : elsewhere; };
  trip.destination.resume = [&] {
    trip.relay->cut();
    EXPECT_TRUE(same(trip.to.bytes(), trip.from.bytes()));
  };
  ASSERT_TRUE(trip.succeeds());
  EXPECT_GE(calls, 2);
  EXPECT_THAT(missing, testing::Contains(testing::Gt(0)));
}

TEST_F(Resume, AnOutageHoldsUpOnlyThreadsThatNeedAMissingPageAndCountsTheirWait) {
  RelayedTrip trip(Mode::kPostcopy, 1s);
  trip.send_options.max_bandwidth = 1;
  trip.destination.resume = [&] { trip.relay->cut(); };
  trip.send_options.on_outage = [](const Outage&) { return ""; };
  std::future<void> independent;
  std::future<testing::AssertionResult> dependent;
  int calls = 0;
  trip.receive_options.on_outage = [&](const Outage&) {
    if (++calls == 1) {
      dependent = std::async(std::launch::async, [&] {
        return same(trip.to.bytes().subspan(kPage), trip.from.bytes().subspan(kPage));
      });
      independent = std::async(std::launch::async, [&] {
        trip.to.discard(0, kPage);
        EXPECT_EQ(trip.to.bytes()[0], std::byte{});
      });
      EXPECT_EQ(independent.wait_for(10s), std::future_status::ready);
    } else {
      trip.relay->cut(false);
    }
    return "";
  };
  ASSERT_TRUE(trip.succeeds());
  EXPECT_TRUE(dependent.get());
  EXPECT_GT(trip.received.faults.percentile(1), 500ms);  // The outage lasted another time-out.
}

TEST_F(Resume, ASourceThatIsGoneIsReportedAndItsPagesStayMissing) {
  RelayedTrip trip(Mode::kPostcopy, 1s);
  trip.send_options.max_bandwidth = 1;
  trip.destination.resume = [&] { trip.relay->cut(); };
  trip.run();
  const std::string pages = std::to_string(4 * kMiB / kPage);
  EXPECT_TRUE(ended(trip.received, Status::kIncomplete, ErrorCode::kPeerFailed, pages + " pages"));
  EXPECT_EQ(trip.received.pages.missing, 4 * kMiB / kPage);
  EXPECT_TRUE(ended(trip.sent, Status::kInDoubt, ErrorCode::kPeerFailed, "in doubt"));
  EXPECT_EQ(trip.resumes_at_source, 0);

  // Another process's look at a missing page fails, where it would otherwise find zeros.
  const UniqueFd memory(open("/proc/self/mem", O_RDONLY | O_CLOEXEC));
  char byte = 0;
  EXPECT_EQ(pread(memory.get(), &byte, 1, reinterpret_cast<off_t>(trip.to.bytes().data())), -1);
}

TEST_F(Resume, GivesUpAtTheTimeOutOrACancelWithTheSourceRunning) {
  for (const bool cancels : {false, true}) {
    RelayedTrip trip(Mode::kPrecopy, cancels ? 1h : 1s);
    trip.destination.load_state = [&](auto) { return trip.relay->cut(), Result<>(); };
    const auto cancel_on_log = [&](std::stop_source& cancel) {
      return [&cancel, cancels](const std::string&) { cancels&& cancel.request_stop(); };
    };
    trip.send_options.on_log = cancel_on_log(trip.cancel_sender);
    trip.receive_options.on_log = cancel_on_log(trip.cancel_receiver);
    trip.run();
    EXPECT_EQ(trip.sent.status, cancels ? Status::kCancelled : Status::kFailed);
    EXPECT_EQ(trip.received.status, trip.sent.status);
    EXPECT_TRUE(trip.source_carries_on());
  }
}

TEST_F(Resume, LinksThatKeepBreakingAndGainNothingEndAtTheTimeOut) {
  RelayedTrip trip(Mode::kPrecopy, 500ms);
  trip.never_converge();
  const auto dirty_all = trip.source.collect_dirty;
  int scans = 0;
  trip.source.collect_dirty = [&](std::size_t region, std::span<std::uint64_t> bitmap) {
    if (++scans % 2 == 0) trip.relay->cut(false);
    return dirty_all(region, bitmap);
  };
  trip.run();
  EXPECT_EQ(trip.sent.status, Status::kFailed);
  EXPECT_TRUE(trip.source_carries_on());
}

TEST_F(Resume, BreaksAtRandomMomentsNeverCostAByte) {
  std::uint32_t reconnections = 0;
  for (unsigned seed = 0; seed < 12; ++seed) {
    SCOPED_TRACE(seed);
    const Memory from(8 * kMiB);
    const Memory to(8 * kMiB);
    Workload workload(from, 0, 0);
    RelayedTrip trip(std::array{Mode::kPrecopy, Mode::kAuto, Mode::kPostcopy}[seed % 3]);
    trip.source = workload.as_source(Tracking::kBitmap);
    bool is_running = true;
    trip.source.pause = [&] { return is_running = false, Result<>(); };
    trip.source.resume = [&] { is_running = true, workload.step(); };
    trip.source.collect_dirty = [&, log = trip.source.collect_dirty](auto region, auto bitmap) {
      for (int step = 0; is_running && step < 300; ++step) workload.step();
      return log(region, bitmap);
    };
    trip.places = {{.memory = to.bytes()}};
    trip.send_options.max_bandwidth = 100 * kMiB;
    trip.send_options.max_downtime = seed % 3 == 0 ? 1h : 0h;
    std::jthread cutter;
    trip.destination.place = [&](auto) {
      cutter = std::jthread([&trip, seed] {
        std::mt19937 random(seed);
        for (int cut = 0; cut < 8; ++cut) {
          std::this_thread::sleep_for(random() % 25'000 * 1us);
          trip.relay->cut(false);
        }
      });
      return trip.places;
    };
    trip.destination.resume = [&] {
      ++trip.resumes_at_destination;
      EXPECT_TRUE(same(to.bytes(), from.bytes()));
    };
    ASSERT_TRUE(trip.succeeds());
    EXPECT_FALSE(is_running);
    EXPECT_EQ(trip.resumes_at_destination, 1);
    reconnections += trip.sent.reconnections;
  }
  EXPECT_GT(reconnections, 0);
}

}  // namespace
}  // namespace verbena::test
