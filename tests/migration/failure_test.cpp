// Hooks that fail or dawdle, cancels, and peers that die or stop.

#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>
#include <filesystem>

#include "migration/trip.hpp"

namespace verbena::test {
namespace {

using testing::HasSubstr;

enum class Hook { kPlace, kPause, kSaveState, kLoadState };
constexpr std::array kHooks{Hook::kPlace, Hook::kPause, Hook::kSaveState, Hook::kLoadState};

bool is_at_source(Hook hook) { return hook == Hook::kPause || hook == Hook::kSaveState; }

void interpose(Trip& trip, Hook hook, const std::function<Result<>()>& action) {
  switch (hook) {
    case Hook::kPlace:
      trip.destination.place = [=, &trip](auto) {
        return action().map([&] { return trip.places; });
      };
      break;
    case Hook::kPause:
      trip.source.pause = [=, &trip] { return action().map([&] { ++trip.pauses; }); };
      break;
    case Hook::kSaveState:
      trip.source.save_state = [=] {
        return action().map([] { return std::vector<std::byte>(); });
      };
      break;
    case Hook::kLoadState:
      trip.destination.load_state = [=](auto) { return action(); };
  }
}

TEST(Hooks, AFailureOrAnExceptionReachesBothEndsAsOneLine) {
  for (const Hook hook : kHooks) {
    for (const bool throws : {false, true}) {
      Trip trip;
      interpose(trip, hook, [&]() -> Result<> {
        if (throws) throw std::runtime_error("no\nluck");
        return fail(ErrorCode::kApplication, "no\nluck");
      });
      trip.run();
      const Report& own = is_at_source(hook) ? trip.sent : trip.received;
      const Report& other = is_at_source(hook) ? trip.received : trip.sent;
      EXPECT_TRUE(ended(own, Status::kFailed, ErrorCode::kApplication, R"(no\x0aluck)"));
      EXPECT_TRUE(ended(other, Status::kFailed,
                        hook == Hook::kPlace ? ErrorCode::kRefused : ErrorCode::kPeerFailed,
                        R"(no\x0aluck)"));
      EXPECT_TRUE(trip.source_carries_on());
    }
  }
}

TEST(Hooks, OneThatOutlastsTheTimeOutIsNotSilence) {
  Trip trip;
  trip.send_options.timeout = trip.receive_options.timeout = 1s;
  const auto dawdle = [] { return std::this_thread::sleep_for(1200ms), Result<>(); };
  interpose(trip, Hook::kSaveState, dawdle);
  // Long enough for the heartbeats to use up a window of credits.
  interpose(trip, Hook::kLoadState, [&] { return dawdle().and_then(dawdle); });
  trip.source.pause = nullptr;
  EXPECT_TRUE(trip.succeeds());
}

TEST(Hooks, AStuckLoadDoesNotKeepTheWorkloadPaused) {
  Trip trip;
  trip.send_options.timeout = 1s;
  std::promise<void> resumed;
  trip.source.resume = [&] { ++trip.resumes_at_source, resumed.set_value(); };
  interpose(trip, Hook::kLoadState, [&] { return resumed.get_future().wait_for(30s), Result<>(); });
  trip.run();
  EXPECT_TRUE(ended(trip.sent, Status::kFailed, ErrorCode::kTimedOut, "not loaded the state"));
  EXPECT_TRUE(ended(trip.received, Status::kFailed, ErrorCode::kPeerFailed, "the sender"));
  EXPECT_EQ(trip.pauses, 1);
  EXPECT_TRUE(trip.source_carries_on());
}

TEST(Cancel, EitherEndInEachHookLeavesTheSourceRunning) {
  for (const Hook hook : kHooks) {
    for (const bool by_sender : {false, true}) {
      Trip trip;
      interpose(trip, hook, [&] {
        (by_sender ? trip.cancel_sender : trip.cancel_receiver).request_stop();
        return Result<>();
      });
      trip.run();
      EXPECT_TRUE(ended(trip.sent, Status::kCancelled, ErrorCode::kCancelled, "cancelled"));
      EXPECT_TRUE(ended(trip.received, Status::kCancelled, ErrorCode::kCancelled, "cancelled"));
      EXPECT_TRUE(trip.source_carries_on());
    }
  }
}

TEST(Cancel, EndsARoundThatWouldTakeAnHour) {
  Trip trip;
  trip.send_options.max_bandwidth = 1000;
  trip.receive_options.on_progress = [&](const Progress&) { trip.cancel_sender.request_stop(); };
  trip.run();
  EXPECT_EQ(trip.sent.status, Status::kCancelled);
  EXPECT_EQ(trip.received.status, Status::kCancelled);
}

TEST(Cancel, ComesTooLateAfterTheCommit) {
  Trip trip;
  trip.destination.resume = [&] {
    trip.cancel_sender.request_stop();
    trip.cancel_receiver.request_stop();
  };
  EXPECT_TRUE(trip.succeeds());
  EXPECT_EQ(trip.resumes_at_source, 0);
}

TEST(Cancel, LeavesNoThreadOrDescriptorBehind) {
  const auto count = [](const char* folder) {
    return std::distance(std::filesystem::directory_iterator(folder), {});
  };
  const auto cancelled_and_completed = [] {
    Trip trip;
    trip.source.tracking = Tracking::kAuto;
    trip.source.collect_dirty = [](auto, auto) { return Result<>(); };
    interpose(trip, Hook::kPause, [&] { return trip.cancel_sender.request_stop(), Result<>(); });
    trip.run();
    trip.send_options.cancel = {};
    EXPECT_TRUE(trip.succeeds());
  };
  cancelled_and_completed();  // The device may keep what it makes on first use.
  const auto descriptors = count("/proc/self/fd");
  const auto threads = count("/proc/self/task");
  for (int i = 0; i < 5; ++i) cancelled_and_completed();
  // It may also let go of a connection a moment late; a leak would be one for each migration.
  EXPECT_LT(count("/proc/self/fd"), descriptors + 10);
  EXPECT_LT(count("/proc/self/task"), threads + 5);
}

// The other end, as a process that sends itself a signal in one of its hooks.
class DoomedPeer {
 public:
  DoomedPeer(std::string_view hook, int signal, const std::string& address) {
    std::array<int, 2> ends{};
    EXPECT_EQ(pipe2(ends.data(), O_CLOEXEC), 0);
    output_.reset(ends[0]);
    const UniqueFd input(ends[1]);
    const std::array<std::string, 3> words{std::string(hook), std::to_string(signal), address};
    process_ = fork();
    if (process_ != 0) return;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dup2(input.get(), STDOUT_FILENO);
    execl(VERBENA_DOOMED_PEER, "doomed_peer", words[0].c_str(), words[1].c_str(), words[2].c_str(),
          nullptr);
    _exit(1);
  }
  DoomedPeer(const DoomedPeer&) = delete;
  DoomedPeer& operator=(const DoomedPeer&) = delete;
  ~DoomedPeer() {
    kill(process_, SIGKILL);
    waitpid(process_, nullptr, 0);
  }

  [[nodiscard]] std::string address() const {
    std::array<char, 100> text{};
    EXPECT_GT(read(output_.get(), text.data(), text.size() - 1), 0);
    return text.data();
  }

 private:
  pid_t process_;
  UniqueFd output_;
};

TEST(Peer, AReceiverKilledBeforeTheCommitLeavesTheSourceRunning) {
  for (const std::string_view hook : {"place", "progress", "load_state"}) {
    const DoomedPeer peer(hook, SIGKILL, kAnyPort);
    Trip trip;
    trip.send_options.timeout = 1s;
    if (hook == "progress") trip.send_options.max_bandwidth = kMiB;
    const Report report = send(trip.source, peer.address(), trip.send_options);
    EXPECT_TRUE(ended(report, Status::kFailed, ErrorCode::kPeerFailed, "lost the receiver"))
        << hook;
    EXPECT_EQ(trip.resumes_at_source, hook == "load_state" ? 1 : 0);
  }
}

TEST(Peer, AStoppedReceiverIsFoundByTheTimeOut) {
  const DoomedPeer peer("load_state", SIGSTOP, kAnyPort);
  Trip trip;
  trip.send_options.timeout = 1s;
  const Report report = send(trip.source, peer.address(), trip.send_options);
  EXPECT_EQ(report.status, Status::kFailed);
  EXPECT_THAT(message_of(report), HasSubstr("the receiver at"));
  EXPECT_EQ(trip.resumes_at_source, 1);
}

TEST(Peer, AReceiverKilledAfterTheCommitLeavesTheSourcePausedAndInDoubt) {
  const DoomedPeer peer("resume", SIGKILL, kAnyPort);
  Trip trip;
  trip.send_options.timeout = 1s;
  const Report report = send(trip.source, peer.address(), trip.send_options);
  EXPECT_TRUE(ended(report, Status::kInDoubt, ErrorCode::kPeerFailed, "in doubt"));
  EXPECT_EQ(trip.pauses, 1);
  EXPECT_EQ(trip.resumes_at_source, 0);
}

TEST(Peer, AKilledSenderNeverStartsTheDestination) {
  for (const std::string_view hook : {"sending", "save_state"}) {
    Trip trip;
    trip.receive_options.timeout = 2s;
    const DoomedPeer peer(hook, SIGKILL, trip.start_receiving());
    EXPECT_TRUE(
        ended(trip.receiving.get(), Status::kFailed, ErrorCode::kPeerFailed, "lost the sender"));
    EXPECT_EQ(trip.resumes_at_destination, 0);
  }
}

TEST(Addresses, EachMistakeIsNamed) {
  Trip trip;
  trip.listen_at = free_address();
  const std::string address = trip.listen();
  const auto second = Receiver::listen(address, trip.receive_options);
  ASSERT_FALSE(second);
  EXPECT_THAT(second.error().message, HasSubstr("already in use"));
  trip.receiver.reset();
  const auto to = [&](std::string_view where) {
    return send(trip.source, where, trip.send_options);
  };
  EXPECT_TRUE(ended(to(address), Status::kFailed, ErrorCode::kUnreachable, "nobody is listening"));
  EXPECT_TRUE(ended(to("a..b:1"), Status::kFailed, ErrorCode::kUnreachable, "cannot resolve"));
  EXPECT_TRUE(ended(to("rdma:host"), Status::kFailed, ErrorCode::kInvalidArgument, "no port"));
  EXPECT_EQ(trip.pauses, 0);
}

}  // namespace
}  // namespace verbena::test
