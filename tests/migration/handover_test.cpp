// The two machines that decide the handover, joined by a model of the network. The model only
// carries messages and does what the machines say.

#include "migration/protocol/handover.hpp"

#include <deque>
#include <random>
#include <set>

#include <gtest/gtest.h>
#include <rapidcheck.h>

namespace verbena::migration {
namespace {

using Purpose = session::Greeting::Purpose;

const Failure kBreak(ErrorCode::kPeerFailed, "", Cause::kConnectionFailed);
const std::array kFailures{kBreak, Failure(ErrorCode::kTimedOut, "", Cause::kPeerSilent),
                           Failure(ErrorCode::kSystem, ""), Failure(ErrorCode::kCancelled, ""),
                           Failure(ErrorCode::kApplication, "")};

// Connections keep their order, but each end finds a break in its own time. Requests for new ones
// are lost, repeated and overtaken. In postcopy the destination starts with pages missing.
struct World {
  struct Connections {
    std::deque<Message> to_source;
    std::deque<Message> to_destination;
    std::deque<Message> backlog;  // The destination's messages that wait for credit.
  };

  static Message next(std::deque<Message>& queue) {
    Message message = std::move(queue.front());
    queue.pop_front();
    return message;
  }

  void act(SourceHandover::Action action) {
    if (action == SourceHandover::Action::kResume) runs_at_source = true;
    if (action == SourceHandover::Action::kSendCommit) {
      at_source->to_destination.emplace_back(Commit{source.attempt()});
    }
  }

  void work_at_source() {
    if (source.is_over()) return;
    if (!at_source) {
      const bool asks = source.is<SourceHandover::Asking>();
      requests.push_back({.purpose = asks ? Purpose::kQuestion : Purpose::kResume,
                          .number = asks ? source.attempt() : 0,
                          .serial = ++serial});
    } else if (source.is<SourceHandover::Running>()) {
      runs_at_source = false;
      source.handle_paused(ending);
      at_source->to_destination.emplace_back(Finish{source.attempt()});
    } else if (source.is<SourceHandover::Serving>()) {
      at_source->to_destination.emplace_back(Offer{});
    }
  }

  void receive_at_source() {
    if (!at_source || at_source->to_source.empty()) return;
    const Message message = next(at_source->to_source);
    if (std::holds_alternative<Abort>(message)) {
      return fail_source({ErrorCode::kPeerFailed, "", Cause::kPeerAborted});
    }
    const Expected<SourceHandover::Action> action = source.handle_message(message);
    action ? act(*action) : fail_source(action.error());
  }

  void fail_source(Failure failure) {
    if (!at_source) return;
    const auto is_abort = [](const Message& it) { return std::holds_alternative<Abort>(it); };
    if (failure.cause == Cause::kConnectionFailed &&
        std::ranges::any_of(at_source->to_source, is_abort)) {
      failure.cause = Cause::kPeerLeft;
    }
    act(source.handle_failure(failure));
    at_source.reset();
  }

  void receive_at_destination(bool refuses) {
    if (!at_destination || at_destination->to_destination.empty()) return;
    const Message message = next(at_destination->to_destination);
    if (const auto* finish = std::get_if<Finish>(&message)) {
      if (!destination.handle_loaded(finish->attempt)) return fail_destination(kFailures.back());
      loaded = finish->attempt;
      at_destination->backlog.emplace_back(Ready{loaded});
    } else if (const auto* commit = std::get_if<Commit>(&message)) {
      if (!destination.handle_commit(commit->attempt)) return fail_destination(kBreak);
      if (refuses && ending == Mode::kPrecopy) {
        destination.handle_refusal(loaded);
        return fail_destination(kFailures.back());
      }
      ++starts;
      RC_ASSERT(loaded == source.attempt());  // What runs is the latest state.
      at_destination->backlog.emplace_back(Confirm{loaded});
      if (missing == 0) destination.handle_complete();
    } else if (missing != 0) {
      if (--missing != 0) return;
      destination.handle_complete();
      at_destination->backlog.emplace_back(Complete{});
    }
  }

  void fail_destination(const Failure& failure) {
    if (!at_destination || destination.is_complete()) return;
    has_destination_ended = !destination.handle_failure(failure);
    if (has_destination_ended && destination.may_abort(!at_destination->backlog.empty())) {
      at_destination->to_source.emplace_back(Abort{});
    }
    at_destination.reset();
  }

  void deliver(const session::Greeting& request, bool is_answer_heard) {
    is_answer_heard = is_answer_heard && request.serial == serial && !at_source;
    if (has_restarted) return is_answer_heard ? act(source.give_up()) : void();
    const std::optional<Answer> answer = destination.handle_greeting(request);
    if (!answer) {
      fail_destination(kBreak);
      if (has_destination_ended) return;
      at_destination = std::make_shared<Connections>();
      if (is_answer_heard && !source.is_over()) at_source = at_destination;
    }
    if (is_answer_heard) act(source.handle_answer(answer.value_or(Answer::kAccepted)));
  }

  void step(unsigned choice, unsigned which) {
    if (choice < 3) {
      work_at_source();
    } else if (choice < 6) {
      receive_at_destination(which == 0);
    } else if (choice < 9) {
      receive_at_source();
    } else if (choice < 11) {
      if (at_destination && !at_destination->backlog.empty()) {
        at_destination->to_source.push_back(next(at_destination->backlog));
      }
    } else if (choice < 14 && !requests.empty()) {
      const session::Greeting request =
          requests[requests.size() - 1 - which % 2 * which % requests.size()];
      deliver(request, which % 4 != 3);
    } else if (choice == 14 && which < 8) {
      fail_source(kFailures[which % kFailures.size()]);
    } else if (choice == 15 && which < 5) {
      fail_destination(kFailures[which]);
    } else if (choice == 15 && which == 5) {
      has_restarted = true;
      at_destination.reset();
    }
  }

  Mode ending;
  int missing = ending == Mode::kPostcopy ? 2 : 0;
  SourceHandover source;
  DestinationHandover destination;
  std::shared_ptr<Connections> at_source = std::make_shared<Connections>();
  std::shared_ptr<Connections> at_destination = at_source;
  std::vector<session::Greeting> requests;
  std::uint32_t serial = 0;
  std::uint32_t loaded = 0;
  bool runs_at_source = true;
  int starts = 0;  // At the destination.
  bool has_destination_ended = false;
  bool has_restarted = false;
};

TEST(Handover, NeverTwoOwnersAndNeverADroppedOnlyCopy) {
  std::set<std::pair<Mode, std::size_t>> seen;
  EXPECT_TRUE(rc::check([&] {
    std::mt19937 random(*rc::gen::resize(100, rc::gen::arbitrary<std::uint32_t>()));
    for (int run = 0; run < 100; ++run) {
      World world{run % 2 == 0 ? Mode::kPrecopy : Mode::kPostcopy};
      for (int step = 0; step < 150; ++step) {
        const unsigned choice = random() % 16;
        world.step(choice, random() % 16);
        seen.emplace(world.ending, world.source.phase().index());
        if (world.starts + (world.runs_at_source ? 1 : 0) > 1) RC_FAIL("two copies have run");
      }
      world.act(world.source.give_up());
      RC_ASSERT(world.source.is_over());
      RC_ASSERT(world.source.is<SourceHandover::Failed>() == world.runs_at_source);
      RC_ASSERT(!world.source.is<SourceHandover::Completed>() ||
                (world.starts == 1 && world.missing == 0));
    }
  }));
  // Only postcopy serves.
  EXPECT_EQ(seen.size(), 2 * std::variant_size_v<SourceHandover::Phase> - 1);
}

}  // namespace
}  // namespace verbena::migration
