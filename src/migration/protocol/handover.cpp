#include "migration/protocol/handover.hpp"

#include <algorithm>

namespace verbena::migration {

void SourceHandover::handle_paused() {
  if (state_ != State::kOwner) return;
  state_ = State::kOffering;
  ++attempt_;
}

bool SourceHandover::handle_ready(std::uint32_t attempt) {
  if (state_ != State::kOffering || attempt != attempt_) return false;
  state_ = State::kConfirming;
  return true;
}

void SourceHandover::handle_answer(std::uint32_t attempt, Answer answer) {
  if (!is_waiting() || attempt != attempt_) return;
  if (answer == Answer::kCommitted) state_ = State::kServing;
  if (answer == Answer::kCompleted) state_ = State::kReleased;
  if (answer == Answer::kNotCommitted && state_ != State::kServing) state_ = State::kOwner;
  // A restarted receiver cannot say what its predecessor did.
  if (answer == Answer::kUnknownMigration) state_ = State::kInDoubt;
}

void SourceHandover::handle_break() {
  if (state_ == State::kOffering) state_ = State::kOwner;
  if (state_ == State::kConfirming) state_ = State::kAsking;
}

void SourceHandover::give_up() {
  handle_break();
  if (is_waiting()) state_ = State::kInDoubt;
}

bool DestinationHandover::handle_loaded(std::uint32_t attempt) {
  if (is_committed() || attempt <= std::max(ready_, refused_)) return false;
  ready_ = attempt;
  return true;
}

bool DestinationHandover::handle_commit(std::uint32_t attempt) {
  if (is_committed() || attempt != ready_ || attempt <= refused_) return false;
  stage_ = Stage::kCommitted;
  return true;
}

void DestinationHandover::handle_refusal() {
  if (stage_ == Stage::kCommitted) stage_ = Stage::kLoading;
  give_up();
}

void DestinationHandover::handle_complete() {
  if (stage_ == Stage::kCommitted) stage_ = Stage::kComplete;
}

Answer DestinationHandover::handle_question(std::uint32_t attempt) {
  answered_ = std::max(answered_, attempt);
  if (is_complete()) stage_ = Stage::kTold;
  if (is_committed()) return is_complete() ? Answer::kCompleted : Answer::kCommitted;
  refused_ = std::max(refused_, attempt);
  return Answer::kNotCommitted;
}

void DestinationHandover::give_up() { refused_ = std::max(refused_, ready_); }

}  // namespace verbena::migration
