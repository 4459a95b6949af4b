// One real end against a peer that follows a script: strangers, broken rules, broken handovers.

#include "migration/protocol/handover.hpp"
#include "migration/protocol/introduction.hpp"
#include "migration/trip.hpp"
#include "rdma/address.hpp"
#include "rdma/device_choice.hpp"
#include "session/acceptor.hpp"
#include "session/incoming_session.hpp"
#include "session/outgoing_session.hpp"

namespace verbena::test {
namespace {

using namespace migration;
using session::Greeting;

// Skips other messages, and throws if the peer stops.
template <class Wanted>
Wanted await(session::Session& session) {
  while (true) {
    const std::optional<Message> message = decode_received(session.connections().receive()).value();
    if (message && std::holds_alternative<Wanted>(*message)) return std::get<Wanted>(*message);
  }
}

struct Script {
  const std::unique_ptr<rdma::Waiter> waiter = rdma::Waiter::create({}).value();
  const Options options = usual_options();
};

// Sends one region of 4 MiB, all zeros.
class ScriptedSender : public Script {
 public:
  explicit ScriptedSender(const std::string& address) { EXPECT_TRUE(session.open(address)); }

  void send(const Message& message) { session.connections().send(encode(message)); }
  void hang_up() { session.disconnect(connection_failure("hung up").value(), true); }

  void introduce() {
    send(Hello{.page_size = 4096, .region_count = 1});
    send(Regions{{{.name = "ram", .size = 4 * kMiB}}});
    EXPECT_TRUE(session.widen(await<Welcome>(session).lanes));
  }

  void reach_ready() {
    introduce();
    send(Round{.is_paused = true});
    send(Offer{.extents = {{.pages = {0, 1024}}}});
    send(Finish{.attempt = 1});
    await<Ready>(session);
  }

  Failure await_abort() {
    while (true) {
      if (const auto received = session.connections().receive(); !received) return received.error();
    }
  }

  Answer ask() { return session.ask(1).value(); }

  session::OutgoingSession session{*waiter, options};
};

TEST(Strangers, NeitherEndNorBlockAWaitingReceiver) {
  Trip trip;
  std::atomic<int> notices = 0;
  trip.receive_options.on_log = [&](const std::string&) { ++notices; };
  const std::string address = trip.start_receiving();

  const SocketAddress peer = rdma::resolve(address).value().front();
  const auto manager =
      rdma::ConnectionManager::open(*rdma::choose_library({.device = kDevice}, peer).value())
          .value();
  const auto waiter = rdma::Waiter::create({}).value();
  std::vector<std::byte> other_version = encode(Greeting{});
  other_version[5] = std::byte{99};
  for (const auto& greeting : {{},
                               other_version,
                               encode(Greeting{Greeting::Purpose::kLane}),
                               encode(Greeting{Greeting::Purpose::kResume, {1, 2}, 1})}) {
    const Time deadline = Clock::now() + 10s;
    const auto stranger = rdma::Connection::towards(*manager, peer, *waiter, deadline).value();
    ASSERT_TRUE(stranger->create_queues(nullptr, 1, 1));
    const Expected<> connected = stranger->connect(greeting, *waiter, deadline);
    ASSERT_FALSE(connected);
    EXPECT_EQ(connected.error().code, ErrorCode::kRefused);
  }

  std::deque<ScriptedSender> idlers;
  for (int i = 0; i < 10; ++i) idlers.emplace_back(address);
  idlers[8].send(Commit{});
  idlers[9].send(Hello{.page_size = 4096, .region_count = 1});

  ASSERT_TRUE(trip.succeeds());
  EXPECT_TRUE(same(trip.to.bytes(), trip.from.bytes()));
  EXPECT_GE(notices, 4);
}

TEST(Strangers, ASecondSenderIsToldThatTheReceiverIsBusy) {
  Trip trip;
  Report second;
  trip.source.pause = [&] {
    second = send({}, trip.receiver->address(), trip.send_options);
    return Result<>();
  };
  EXPECT_TRUE(trip.succeeds());
  EXPECT_TRUE(ended(second, Status::kFailed, ErrorCode::kRefused, "busy"));
}

TEST(BadSender, IsCaughtBeforeAnythingIsWrittenOrRun) {
  const Round last{.is_paused = true};
  const std::vector<std::vector<Message>> scripts{
      {Offer{.extents = {{.pages = {0, 1}}}}},
      {last, Offer{.extents = {{.pages = {1024, 1}}}}},
      {last, Offer{.extents = {{.region = 1, .pages = {0, 1}}}}},
      {last, Offer{.number = 5, .extents = {{.pages = {0, 1}}}}},
      {last, Offer{.extents = {{.pages = {1, 1023}}}}, Finish{.attempt = 1}},
      {last, Offer{.extents = {{.pages = {0, 1024}}}}, Finish{.attempt = 1, .state_size = 1}},
      {last, Offer{.extents = {{Extent::Kind::kData, 0, {0, 1}, 0, 0, Seal{}}}}},
      {last, Offer{.extents = {{Extent::Kind::kData, 0, {0, 1}, 0, 0, {}, 4096}}}},
      {last, Offer{.extents = {{Extent::Kind::kData, 0, {0, 17}, 0, 0, {}, 1}}}},
      {last, Offer{.extents = {{.pages = {0, 1}}}, .way = Offer::Way::kEnclosed}},
      {last, StateSize{8192}, Offer{.extents = {{Extent::Kind::kData, 1, {1, 1}}}}},
      {last, StateSize{8192}, Offer{.extents = {{Extent::Kind::kData, 1, {0, 3}}}}},
      {last, StateSize{8192}, Offer{.extents = {{.region = 1, .pages = {0, 2}}}}},
      {last, Offer{.extents = {{.pages = {0, 1024}}}}, StateSize{1}, Finish{1, 1}},
      {last, StatePart{{std::byte{1}}}, StateSize{1}},
      {Round{}, Finish{.attempt = 1}},
      {Commit{.attempt = 1}},
      {Stale{{{0, {0, 1}}}}},
      {Switch{}}};
  for (const std::vector<Message>& script : scripts) {
    Trip trip;
    ScriptedSender sender(trip.start_receiving());
    sender.introduce();
    for (const Message& message : script) sender.send(message);
    EXPECT_THAT(sender.await_abort().message, testing::HasSubstr("broke the protocol"));
    EXPECT_EQ(trip.receiving.get().status, Status::kFailed);
    EXPECT_EQ(trip.resumes_at_destination, 0);
  }
}

TEST(Question, BeforeTheCommitArrivesTheAnswerIsNoForGood) {
  for (const bool link_survives : {false, true}) {
    Trip trip;
    trip.receive_options.timeout = 2s;
    ScriptedSender sender(trip.start_receiving());
    sender.reach_ready();
    if (!link_survives) sender.hang_up();
    EXPECT_EQ(sender.ask(), Answer::kNotCommitted);
    if (link_survives) sender.send(Commit{.attempt = 1});
    EXPECT_EQ(trip.receiving.get().status, Status::kFailed);
    EXPECT_EQ(trip.resumes_at_destination, 0);
  }
}

TEST(Question, AfterTheCommitTheAnswerIsYesAlsoInALaterWait) {
  Trip trip;
  ScriptedSender sender(trip.start_receiving());
  sender.reach_ready();
  sender.send(Commit{.attempt = 1});
  await<Confirm>(sender.session);
  sender.hang_up();
  EXPECT_EQ(sender.ask(), Answer::kCompleted);
  EXPECT_TRUE(completed(trip.receiving.get()));
  trip.start_receiving();
  EXPECT_EQ(sender.ask(), Answer::kCompleted);
}

// Sends by hand, since a session would return credits.
TEST(Abort, NeverTakesThePlaceOfAConfirmationThatWaitsForCredit) {
  if (!kernel::has_userfaultfd()) GTEST_SKIP() << "the kernel forbids userfaultfd";
  using enum Greeting::Purpose;
  Trip trip(Mode::kPostcopy);
  const SocketAddress peer = rdma::resolve(trip.start_receiving()).value().front();
  const auto manager =
      rdma::ConnectionManager::open(*rdma::choose_library({.device = kDevice}, peer).value())
          .value();
  const auto waiter = rdma::Waiter::create({}).value();
  std::vector<std::unique_ptr<rdma::MessageChannel>> channels;
  const auto open = [&](Greeting::Purpose purpose) -> rdma::MessageChannel& {
    const Time deadline = Clock::now() + 10s;
    auto connection = rdma::Connection::towards(*manager, peer, *waiter, deadline).value();
    auto channel = rdma::MessageChannel::create(std::move(connection), nullptr).value();
    EXPECT_TRUE(channel->connection().connect(encode(Greeting{purpose}), *waiter, deadline));
    return *channels.emplace_back(std::move(channel));
  };
  rdma::MessageChannel& control = open(kControl);
  const auto next = [&]() -> std::optional<Message> {
    for (; control.health() && !control.connection().is_closed(); manager->poll()) {
      control.poll();
      if (const auto bytes = control.receive()) return decode(*bytes).value();
    }
    return std::nullopt;
  };

  control.send(encode(Hello{.page_size = static_cast<std::uint32_t>(kPage),
                            .region_count = 1,
                            .postcopy = Hello::Postcopy::kAtOnce}));
  control.send(encode(Regions{{{.name = "ram", .size = 4 * kMiB}}}));
  const std::size_t lanes = std::get<Welcome>(next().value()).lanes;
  open(kReturnPath);
  for (std::size_t lane = 0; lane < lanes; ++lane) open(kLane);
  control.send(encode(Switch{}));
  control.send(encode(Round{.is_paused = true}));
  control.send(encode(Finish{.attempt = 1}));
  ASSERT_TRUE(std::holds_alternative<Switched>(next().value()));
  ASSERT_TRUE(std::holds_alternative<Ready>(next().value()));

  control.send_heartbeat(Clock::now());  // So that the commit has no credit to return.
  std::this_thread::sleep_for(2s);       // The receiver spends its credits on heartbeats.
  control.send(encode(Commit{.attempt = 1}));
  control.send(encode(Switch{}));      // Out of turn, so it fails at once.
  std::this_thread::sleep_for(500ms);  // Past its wait for last words, within that for credit.
  const std::optional<Message> answer = next();
  EXPECT_FALSE(answer && std::holds_alternative<Abort>(*answer)) << "both ends would run";
  EXPECT_EQ(trip.receiving.get().status, Status::kIncomplete);
  EXPECT_EQ(trip.resumes_at_destination, 1);
}

// Takes a migration of no memory as far as the commit, and hangs up.
class ScriptedReceiver : public Script {
 public:
  void hang_up_at_commit() {
    auto sender = std::get<session::PendingConnection>(await_sender(*waiter).value());
    session::IncomingSession session(acceptor, *waiter, sender, [this](const Greeting& greeting) {
      return handover.handle_greeting(greeting);
    });
    ASSERT_TRUE(session.welcome({encode(Wishes()), encode(Welcome{.lanes = 1})}, 1));
    const std::uint32_t attempt = await<Finish>(session).attempt;
    EXPECT_TRUE(handover.handle_loaded(attempt));
    session.connections().send(encode(Ready{attempt}));
    await<Commit>(session);
  }

  Expected<std::variant<session::PendingConnection, rdma::Request>> await_sender(
      const rdma::Waiter& until) {
    return acceptor.await_sender(until, Introduction(), [](auto&) { return false; });
  }

  DestinationHandover handover;
  session::Acceptor acceptor{options};
};

TEST(Question, TheSourceActsOnTheAnswer) {
  for (const Status expected : {Status::kCompleted, Status::kFailed, Status::kInDoubt}) {
    ScriptedReceiver receiver;
    ASSERT_TRUE(receiver.acceptor.open(kAnyPort));
    Trip trip;
    trip.source.regions.clear();
    const auto until_sent = rdma::Waiter::create(trip.cancel_receiver.get_token()).value();
    auto sending = std::async(std::launch::async, [&] {
      const Report report =
          send(trip.source, receiver.acceptor.address().text(), trip.send_options);
      trip.cancel_receiver.request_stop();
      return report;
    });
    receiver.hang_up_at_commit();
    if (expected == Status::kCompleted) {
      EXPECT_TRUE(receiver.handover.handle_commit(1));
      receiver.handover.handle_complete();
    } else if (expected == Status::kInDoubt) {
      // It forgets, as a restart would make it.
      for (std::uint64_t other = 0; other < 1000; ++other)
        receiver.acceptor.remember({other, 0}, {}, {});
    }
    EXPECT_FALSE(receiver.await_sender(*until_sent));
    EXPECT_EQ(sending.get().status, expected);
    EXPECT_EQ(trip.resumes_at_source, expected == Status::kFailed ? 1 : 0);
  }
}

}  // namespace
}  // namespace verbena::test
