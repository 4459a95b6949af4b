// Migrations that a program drives from its own loop.

#include <poll.h>

#include <set>
#include <thread>

#include <gtest/gtest.h>

#include "verbena/verbena.hpp"

namespace verbena {
namespace {

struct EventLoop : testing::Test {
  EventLoop() {
    const auto note = [this](const std::string& hook) {
      hooks.push_back(hook);
      EXPECT_EQ(std::this_thread::get_id(), loops_thread) << hook;
    };
    source = {.regions = {{"ram", from}},
              .pause = [=] { return note("pause"), Result<>(); },
              .resume = [=] { note("resume here"); },
              .tracking = Tracking::kNone};
    destination = {
        .place = [=, this](auto) { return note("place"), std::vector<DestinationRegion>{{to}}; },
        .load_state = [=](auto) { return note("load"), Result<>(); },
        .resume = [=] { note("resume there"); }};
  }

  // Both ends on this one thread.
  static std::pair<Report, Report> run(Migration& sending, Migration& receiving) {
    std::optional<Report> sent;
    std::optional<Report> received;
    while (!sent || !received) {
      std::array events{pollfd{sent ? -1 : sending.fd(), POLLIN},
                        pollfd{received ? -1 : receiving.fd(), POLLIN}};
      if (poll(events.data(), events.size(), 60'000) <= 0) throw std::runtime_error("it hangs");
      if (events[0].revents != 0) sent = sending.poll();
      if (events[1].revents != 0) received = receiving.poll();
    }
    return {*sent, *received};
  }

  const std::thread::id loops_thread = std::this_thread::get_id();
  std::vector<std::byte> from = std::vector(1 << 20, std::byte{7});
  std::vector<std::byte> to = std::vector(1 << 20, std::byte{});
  std::vector<std::string> hooks;
  Source source;
  Destination destination;
  Receiver receiver = Receiver::listen("127.0.0.1:0").value();
};

TEST_F(EventLoop, HooksProgressAndTheLogComeOnItsThread) {
  std::set<std::thread::id> progress_threads;
  std::set<std::thread::id> log_threads;
  SendOptions options{
      {.on_progress = [&](auto) { progress_threads.insert(std::this_thread::get_id()); },
       .on_log = [&](const auto&) { log_threads.insert(std::this_thread::get_id()); }}};
  options.max_bandwidth = 4 << 20;
  Migration receiving = Migration::receive(receiver, destination).value();
  Migration sending = Migration::send(source, receiver.address(), options).value();
  const auto [sent, received] = run(sending, receiving);

  EXPECT_EQ(sent.status, Status::kCompleted);
  EXPECT_EQ(received.status, Status::kCompleted);
  EXPECT_EQ(to, from);
  EXPECT_EQ(hooks, (std::vector<std::string>{"place", "pause", "load", "resume there"}));
  EXPECT_EQ(progress_threads, std::set{loops_thread});
  EXPECT_EQ(log_threads, std::set{loops_thread});
  ASSERT_EQ(sent.history.size(), 1);
  EXPECT_EQ(sent.history[0].payload, from.size());

  pollfd event{sending.fd(), POLLIN};
  EXPECT_EQ(poll(&event, 1, 0), 1);
  EXPECT_EQ(sending.wait().status, Status::kCompleted);
}

TEST_F(EventLoop, ItsHooksCanSteer) {
  const Steering steering;
  std::stop_source cancel;
  SendOptions options{{.cancel = cancel.get_token(), .on_progress = [&](const Progress& progress) {
                         steering.set_max_bandwidth(0);
                         if (progress.elapsed > std::chrono::minutes(2)) cancel.request_stop();
                       }}};
  options.max_bandwidth = 1;
  options.steering = steering;
  Migration receiving = Migration::receive(receiver, destination).value();
  Migration sending = Migration::send(source, receiver.address(), options).value();
  EXPECT_EQ(run(sending, receiving).first.status, Status::kCompleted);
  EXPECT_EQ(to, from);
}

TEST_F(EventLoop, ACancelledReceiverCanBeUsedAgain) {
  Migration receiving = Migration::receive(receiver, destination).value();
  EXPECT_FALSE(receiving.poll());
  EXPECT_EQ(Migration::receive(receiver, destination).error().code, ErrorCode::kInvalidArgument);
  receiving.cancel();
  EXPECT_EQ(receiving.wait().status, Status::kCancelled);

  receiving = Migration::receive(receiver, destination).value();
  Migration sending = Migration::send(source, receiver.address()).value();
  EXPECT_EQ(run(sending, receiving).second.status, Status::kCompleted);
}

TEST_F(EventLoop, ItOutlivesItsReceiver) {
  Migration receiving = Migration::receive(receiver, destination).value();
  Migration sending = Migration::send(source, Receiver(std::move(receiver)).address()).value();
  EXPECT_EQ(run(sending, receiving).second.status, Status::kCompleted);
}

// When one changes after a release, rename the C++ block in exports.map.
TEST(CppLayout, IsThatOfItsSymbolVersion) {
  EXPECT_EQ((std::array{sizeof(SendOptions), sizeof(Source), sizeof(Destination), sizeof(Report),
                        sizeof(Progress), sizeof(SourceRegion), sizeof(DestinationRegion)}),
            (std::array<std::size_t, 7>{216, 200, 168, 376, 72, 72, 48}));
}

TEST_F(EventLoop, DestroyingItResumesAPausedWorkload) {
  Migration receiving = Migration::receive(receiver, destination).value();
  {
    Migration sending = Migration::send(source, receiver.address()).value();
    while (hooks.empty()) ASSERT_FALSE(receiving.poll() || sending.poll());
    while (hooks.back() != "pause") ASSERT_FALSE(sending.poll());
  }
  EXPECT_EQ(hooks.back(), "resume here");
  EXPECT_EQ(receiving.wait().status, Status::kCancelled);
}

TEST_F(EventLoop, AHooksExceptionEndsTheMigrationAndNotTheLoop) {
  destination.load_state = [](auto) -> Result<> { throw std::runtime_error("no room"); };
  Migration receiving = Migration::receive(receiver, destination).value();
  Migration sending = Migration::send(source, receiver.address()).value();
  EXPECT_NE(run(sending, receiving).first.error.value().message.find("no room"), std::string::npos);
  EXPECT_EQ(hooks.back(), "resume here");
}

}  // namespace
}  // namespace verbena
