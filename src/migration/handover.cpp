#include "migration/handover.hpp"

#include <algorithm>

namespace verbena::migration {

void SourceHandover::handle_paused() {
  if (state_ != State::kOwner) return;
  state_ = State::kOffering;
  ++attempt_;
  deadline_ = Time::max();
}

bool SourceHandover::handle_ready(std::uint32_t attempt) {
  if (state_ != State::kOffering || attempt != attempt_) return false;
  state_ = State::kConfirming;
  return true;
}

void SourceHandover::handle_answer(std::uint32_t attempt, Answer answer) {
  if (!is_waiting() || attempt != attempt_) return;
  if (answer == Answer::kCommitted) state_ = State::kReleased;
  if (answer == Answer::kNotCommitted) state_ = State::kOwner;
  // A restarted receiver cannot say what its predecessor did.
  if (answer == Answer::kUnknownMigration) state_ = State::kInDoubt;
}

void SourceHandover::handle_tick(Time now) {
  if (is_waiting() && now >= deadline_) state_ = State::kInDoubt;
}

void SourceHandover::stop_by(Time deadline, State meanwhile) {
  if (state_ == State::kOffering) {
    state_ = State::kOwner;
  } else if (is_waiting()) {
    state_ = meanwhile;
    deadline_ = std::min(deadline_, deadline);
  }
}

bool DestinationHandover::handle_loaded(std::uint32_t attempt) {
  if (is_committed_ || attempt <= std::max(ready_, refused_)) return false;
  ready_ = attempt;
  return true;
}

bool DestinationHandover::handle_commit(std::uint32_t attempt) {
  if (is_committed_ || attempt != ready_ || attempt <= refused_) return false;
  is_committed_ = true;
  return true;
}

Answer DestinationHandover::handle_question(std::uint32_t attempt) {
  answered_ = std::max(answered_, attempt);
  if (is_committed_) return Answer::kCommitted;
  refused_ = std::max(refused_, attempt);
  return Answer::kNotCommitted;
}

void DestinationHandover::give_up() { refused_ = std::max(refused_, ready_); }

}  // namespace verbena::migration
