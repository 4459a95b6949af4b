// What a key protects, seen from a relay between the two ends.

#include "migration/relay.hpp"
#include "session/credentials.hpp"

namespace verbena::test {
namespace {

using Keyed = WithPostcopy<testing::Test>;
using Passage = Relay::Passage;

constexpr std::array kModes{Mode::kPrecopy, Mode::kPostcopy};

void share_key(Trip& trip) {
  trip.send_options.key = trip.receive_options.key = Key::generate().value();
}

// The first page is asked for by a fault, and the others are streamed.
void touch_first_page(Trip& trip) {
  trip.destination.load_state = [&trip](auto) {
    touch(trip.to.bytes().data());
    return Result<>();
  };
}

struct Markers {
  bool page = false;
  bool state = false;
  bool name = false;
  friend bool operator==(const Markers&, const Markers&) = default;
};

Markers markers_on_the_wire(Mode mode, Security security, std::size_t state_size) {
  std::map<std::pair<std::size_t, bool>, std::string> heard;
  {
    RelayedTrip trip(mode);
    share_key(trip);
    if (security == Security::kNone) trip.send_options.key = trip.receive_options.key = {};
    trip.send_options.encrypt_pages = security == Security::kEncrypted;
    trip.receive_options.encrypt_pages = security == Security::kEncrypted;
    trip.source.regions[0].name = "secret-name";
    for (std::size_t at = 0; at < 4 * kMiB; at += kPage) {
      std::memcpy(&trip.from.bytes()[at], "secret-page", sizeof "secret-page");
    }
    trip.source.save_state = [state_size] {
      std::vector<std::byte> state(state_size);
      std::memcpy(&state[state_size / 2], "secret-state", sizeof "secret-state");
      return state;
    };
    touch_first_page(trip);
    trip.tap = [&](const Passage& it) { heard[{it.wire, it.is_from_caller}] += it.bytes; };
    EXPECT_TRUE(trip.succeeds());
    EXPECT_TRUE(same(trip.to.bytes(), trip.from.bytes()));
    EXPECT_EQ(trip.sent.security, security);
    EXPECT_EQ(trip.received.security, security);
  }
  const auto has = [&](std::string_view marker) {
    return std::ranges::any_of(
        heard, [&](const auto& it) { return it.second.find(marker) != std::string::npos; });
  };
  return {has("secret-page"), has("secret-state"), has("secret-name")};
}

TEST_F(Keyed, ARelaySeesNoMarker) {
  for (const Mode mode : kModes) {
    for (const std::size_t state : {100, 50'001, 700'001}) {
      EXPECT_EQ(markers_on_the_wire(mode, Security::kNone, state), (Markers{true, true, true}));
      EXPECT_EQ(markers_on_the_wire(mode, Security::kAuthenticated, state),
                (Markers{.page = true}));
      EXPECT_EQ(markers_on_the_wire(mode, Security::kEncrypted, state), Markers{});
    }
  }
}

TEST_F(Keyed, AFlippedBitInAPageIsFetchedAgain) {
  for (const Mode mode : kModes) {
    bool has_flipped = false;
    RelayedTrip trip(mode);
    share_key(trip);
    trip.tap = [&](Passage& it) {
      if (it.bytes.size() > kPage && !std::exchange(has_flipped, true)) it.bytes[kPage / 2] ^= 1;
    };
    touch_first_page(trip);
    ASSERT_TRUE(trip.succeeds());
    EXPECT_EQ(trip.received.reconnections, 1);
    EXPECT_TRUE(same(trip.to.bytes(), trip.from.bytes()));
  }
}

TEST_F(Keyed, AStateThatIsAlteredOrRepeatedIsNeverLoaded) {
  const std::vector state(3000, std::byte{9});
  for (const bool repeats : {false, true}) {
    std::atomic<bool> is_armed = false;
    RelayedTrip trip(Mode::kPrecopy);
    share_key(trip);
    trip.source.save_state = [&] { return is_armed = trip.pauses == 1, state; };
    trip.tap = [&](Passage& it) {
      if (it.wire != 0 || it.bytes.size() < state.size() || !is_armed.exchange(false)) return;
      if (repeats) it.bytes += it.bytes;
      if (!repeats) it.bytes[state.size() / 2] ^= 1;
    };
    trip.destination.load_state = [&](std::span<const std::byte> loaded) {
      EXPECT_TRUE(same(loaded, state));
      return Result<>();
    };
    ASSERT_TRUE(trip.succeeds());
    EXPECT_EQ(trip.received.reconnections, 1);
    EXPECT_EQ(trip.resumes_at_destination, 1);
  }
}

TEST(Keys, TheWrongSenderIsRefusedAtBothEndsAndTheRightOneThenServed) {
  struct Case {
    bool receiver_has_key;
    std::function<void(Options&)> spoil;
    std::string_view at_sender;
    std::string_view at_receiver;
  };
  const auto use_another = [](Options& it) { it.key = Key::generate().value(); };
  const std::vector<Case> cases{
      {true, use_another, "another key", "another key"},
      {true, [](Options& it) { it.key.reset(); }, "only senders that hold its key", "has no key"},
      {true, [](Options& it) { it.encrypt_pages = false; }, "one end encrypts", "one end encrypts"},
      {false, use_another, "it has no key", "this end has none"}};
  for (const Case& each : cases) {
    Trip trip;
    trip.send_options.key = trip.receive_options.key = {};
    if (each.receiver_has_key) share_key(trip);
    std::string notices;
    trip.receive_options.on_log = [&](const std::string& text) { notices += text; };
    SendOptions wrong = trip.send_options;
    each.spoil(wrong);
    EXPECT_TRUE(ended(send(trip.source, trip.start_receiving(), wrong), Status::kFailed,
                      ErrorCode::kRefused, each.at_sender));
    EXPECT_EQ(trip.pauses, 0);
    EXPECT_TRUE(trip.succeeds());
    EXPECT_THAT(notices, testing::HasSubstr(each.at_receiver));
  }
}

// Connects with a greeting, and returns the answer.
session::Answer answer_to(const std::string& address, std::span<const std::byte> greeting) {
  const SocketAddress peer = rdma::resolve(address).value().front();
  const auto manager = rdma::ConnectionManager::open(*rdma::soft_library().value()).value();
  const auto waiter = rdma::Waiter::create({}).value();
  const auto deadline = Clock::now() + 10s;
  const auto caller = rdma::Connection::towards(*manager, peer, *waiter, deadline).value();
  EXPECT_TRUE(caller->create_queues(nullptr, 1, 1));
  std::ignore = caller->connect(greeting, *waiter, deadline);
  return session::decode_reply(caller->answer()).value().answer;
}

TEST(Keys, NeitherAnEavesdropperNorAnotherHolderOfTheKeyJoinsAMigration) {
  using namespace session;
  std::mutex mutex;
  std::vector<Greeting> overheard;
  std::vector<std::string> log;
  RelayedTrip trip(Mode::kPrecopy);
  trip.receive_options.on_log = [&](const std::string& line) { log.push_back(line); };
  share_key(trip);
  trip.tap = [&](const Passage& it) {
    const std::size_t start = it.bytes.find(std::string_view("VRBN\0\1", 6));
    if (!it.is_from_caller || start == std::string::npos) return;
    const std::scoped_lock lock(mutex);
    overheard.push_back(decode_greeting(std::as_bytes(std::span(it.bytes)).subspan(start)).value());
  };
  trip.source.pause = [&] {
    const std::scoped_lock lock(mutex);
    EXPECT_EQ(answer_to(trip.listen(), encode(overheard.back())), Answer::kWrongKey);
    for (const auto purpose : {Greeting::Purpose::kResume, Greeting::Purpose::kQuestion}) {
      const Greeting forged = Credentials(End::kSender, trip.send_options)
                                  .signed_greeting({.purpose = purpose,
                                                    .session = overheard.back().session,
                                                    .number = 1,
                                                    .serial = 100});
      EXPECT_EQ(answer_to(trip.listen(), encode(forged)), Answer::kWrongKey);
    }
    return Result<>();
  };
  ASSERT_TRUE(trip.succeeds());
  EXPECT_EQ(trip.received.reconnections, 0);
  // The sender's own earlier tries look like the first of these, after an outage.
  using testing::HasSubstr;
  EXPECT_THAT(log, testing::ElementsAre(HasSubstr("late or repeated"), HasSubstr("another key"),
                                        HasSubstr("another key")));
}

TEST(Keys, AForgedNoDoesNotResumeASourceWhoseWorkloadRunsElsewhere) {
  std::atomic<bool> is_committed = false;
  RelayedTrip trip(Mode::kPrecopy, 1s);
  share_key(trip);
  trip.destination.resume = [&] {
    is_committed = true;
    trip.cut_once();
  };
  std::atomic<int> forgeries = 0;
  trip.tap = [&](Passage& it) {
    const std::size_t start = it.bytes.find(std::string_view("VRBN\0\1", 6));
    if (!is_committed || it.is_from_caller || start == std::string::npos) return;
    it.bytes[start + 6] = static_cast<char>(session::Answer::kNotCommitted);
    ++forgeries;
  };
  trip.run();
  EXPECT_GT(forgeries, 0);
  EXPECT_TRUE(completed(trip.received));
  EXPECT_EQ(trip.sent.status, Status::kInDoubt);
  EXPECT_EQ(trip.resumes_at_source, 0);
}

}  // namespace
}  // namespace verbena::test
