#include "migration/protocol/handover.hpp"

#include <algorithm>

namespace verbena::migration {

SourceHandover::Action SourceHandover::enter(Phase next) {
  const bool was_in_pause = is<Paused, Committed, Asking>();
  phase_ = next;
  if (!was_in_pause || is<Asking>()) return Action::kNone;
  if (is<Committed>()) return Action::kSendCommit;
  return is<Running, Failed>() ? Action::kResume : Action::kEndPause;
}

void SourceHandover::handle_paused(Mode ending) { phase_ = Paused{{++attempts_, ending}}; }

Expected<SourceHandover::Action> SourceHandover::handle_message(const Message& message) {
  const auto* paused = std::get_if<Paused>(&phase_);
  const auto* ready = std::get_if<Ready>(&message);
  if (paused && ready && ready->attempt == paused->number) return enter(Committed{{*paused}});

  const auto* committed = std::get_if<Committed>(&phase_);
  const auto* confirm = std::get_if<Confirm>(&message);
  if (committed && confirm && confirm->attempt == committed->number) {
    return committed->ending == Mode::kPostcopy ? enter(Serving{}) : enter(Completed{});
  }
  if (is<Serving>() && std::holds_alternative<Complete>(message)) return enter(Completed{});
  return out_of_turn();
}

SourceHandover::Action SourceHandover::handle_failure(const Failure& failure) {
  if (is<Running, Paused>() && failure.is_break()) return enter(Running{});
  if (const auto* committed = std::get_if<Committed>(&phase_)) {
    // A destination that runs the workload says Confirm first.
    if (failure.cause == Cause::kPeerAborted) return enter(Failed{});
    // Only the destination can settle it, even if the failure is this end's own.
    const bool can_ask = failure.cause != Cause::kPeerLeft && failure.code != ErrorCode::kCancelled;
    if (can_ask) return enter(Asking{{*committed}});
  }
  // A shortage here may pass, and giving up would lose the workload.
  const bool may_pass = failure.is_break() || failure.code == ErrorCode::kSystem;
  return is<Serving>() && may_pass ? Action::kNone : give_up();
}

SourceHandover::Action SourceHandover::handle_answer(Answer answer) {
  if (!awaits_outcome()) return Action::kNone;
  if (answer == Answer::kCommitted) return enter(Serving{});
  if (answer == Answer::kCompleted) return enter(Completed{});
  return answer == Answer::kNotCommitted && is<Asking>() ? enter(Running{}) : Action::kNone;
}

SourceHandover::Action SourceHandover::give_up() {
  if (is_over()) return Action::kNone;
  return awaits_outcome() ? enter(InDoubt{is<Serving>()}) : enter(Failed{});
}

bool DestinationHandover::handle_loaded(std::uint32_t attempt) {
  if (!is<Receiving, Withdrawn>() || attempt <= refused_) return false;
  phase_ = Loaded{attempt};
  return true;
}

bool DestinationHandover::handle_commit(std::uint32_t attempt) {
  const auto* loaded = std::get_if<Loaded>(&phase_);
  if (loaded == nullptr || loaded->attempt != attempt) return false;
  phase_ = Committed{};
  return true;
}

void DestinationHandover::handle_refusal(std::uint32_t attempt) {
  if (is<Committed>()) phase_ = Loaded{attempt};
  give_up();
}

void DestinationHandover::handle_complete() {
  if (is<Committed>()) phase_ = Completed{};
}

bool DestinationHandover::handle_failure(const Failure& failure) {
  give_up();
  // After the commit, giving up would lose the workload, so a shortage is waited out too.
  return failure.is_break() || (is_committed() && failure.code == ErrorCode::kSystem);
}

std::optional<Answer> DestinationHandover::handle_greeting(const session::Greeting& greeting) {
  if (is_complete()) {
    phase_ = Told{};
    return Answer::kCompleted;
  }
  if (greeting.purpose != session::Greeting::Purpose::kQuestion) return std::nullopt;
  if (is_committed()) return Answer::kCommitted;
  refused_ = std::max(refused_, greeting.number);
  const auto is_answered = [&](const auto* it) { return it && it->attempt <= greeting.number; };
  if (is_answered(std::get_if<Loaded>(&phase_)) || is_answered(std::get_if<Withdrawn>(&phase_))) {
    phase_ = Receiving{};
  }
  return Answer::kNotCommitted;
}

void DestinationHandover::give_up() {
  if (const auto* loaded = std::get_if<Loaded>(&phase_)) {
    refused_ = std::max(refused_, loaded->attempt);
    phase_ = Withdrawn{loaded->attempt};
  }
}

}  // namespace verbena::migration
