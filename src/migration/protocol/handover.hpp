#pragma once

// Who owns the workload. Two copies never run, and the only copy of a page is never dropped.
// Neither machine does any I/O: events go in, and the driver acts on what comes out.

#include <cstdint>

#include "migration/protocol/messages.hpp"

namespace verbena::migration {

class SourceHandover {
 public:
  enum class State {
    kOwner,       // The workload may run here.
    kOffering,    // It is paused, and still the source's.
    kConfirming,  // It is given up; the commit is sent, and the link is alive.
    kAsking,      // The link broke after that: reconnect and ask.
    kServing,     // It runs at the destination, which still needs pages from here.
    kReleased,    // It runs there, whole. Final.
    kInDoubt,     // The source gave up waiting. Final; only an operator can tell.
  };

  [[nodiscard]] State state() const { return state_; }
  // Whether the workload is given up, and the outcome still to come.
  [[nodiscard]] bool is_waiting() const {
    return state_ >= State::kConfirming && state_ <= State::kServing;
  }
  [[nodiscard]] std::uint32_t attempt() const { return attempt_; }

  // The workload has been paused: a new attempt begins.
  void handle_paused();
  // True if the commit must now be sent.
  [[nodiscard]] bool handle_ready(std::uint32_t attempt);
  // An answer to a question, or the message that stands for it: Confirm, Complete or Abort.
  void handle_answer(std::uint32_t attempt, Answer answer);
  // The link broke or fell silent, or this end failed.
  void handle_break();
  // The time to reconnect has run out.
  void give_up();

 private:
  State state_ = State::kOwner;
  std::uint32_t attempt_ = 0;
};

class DestinationHandover {
 public:
  [[nodiscard]] bool is_committed() const { return stage_ >= Stage::kCommitted; }
  [[nodiscard]] bool is_complete() const { return stage_ >= Stage::kComplete; }
  // Whether the source may have given the workload up without learning how it ended.
  [[nodiscard]] bool may_be_asked() const {
    return is_committed() ? stage_ == Stage::kComplete : ready_ > answered_;
  }

  // The state of this attempt is loaded. True if Ready must now be sent.
  [[nodiscard]] bool handle_loaded(std::uint32_t attempt);
  // True, at most once, if the workload must now run.
  [[nodiscard]] bool handle_commit(std::uint32_t attempt);
  // Undoes the commit, of which the source has not been told; the workload has not run.
  void handle_refusal();
  // After the commit: every page is here.
  void handle_complete();
  // kNotCommitted holds for good, and kCommitted can only turn into kCompleted.
  [[nodiscard]] Answer handle_question(std::uint32_t attempt);
  // Refuses the commit that may be on its way. Call it at a break, and before sending Abort.
  void give_up();

 private:
  enum class Stage { kLoading, kCommitted, kComplete, kTold };
  Stage stage_ = Stage::kLoading;
  // The latest attempt that was, in turn: declared ready, refused, and asked about.
  std::uint32_t ready_ = 0;
  std::uint32_t refused_ = 0;
  std::uint32_t answered_ = 0;
};

}  // namespace verbena::migration
