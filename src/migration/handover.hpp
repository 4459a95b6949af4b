#pragma once

// Who owns the workload. Two copies never run, and the only copy is never dropped.
// Neither machine does any I/O: events go in, and the driver acts on what comes out.

#include <chrono>
#include <cstdint>

#include "migration/messages.hpp"

namespace verbena::migration {

class SourceHandover {
 public:
  using Time = std::chrono::steady_clock::time_point;
  enum class State {
    kOwner,       // The workload may run here.
    kOffering,    // It is paused, and still the source's.
    kConfirming,  // It is given up; the commit is sent, and the link is alive.
    kAsking,      // The link broke after that: reconnect and ask.
    kReleased,    // It runs at the destination. Final.
    kInDoubt,     // No answer came. Final; only an operator can tell.
  };
  // How long a cancel lets an outcome that is about to arrive still do so.
  static constexpr std::chrono::seconds kCancelGrace{1};

  explicit SourceHandover(std::chrono::milliseconds timeout) : timeout_(timeout) {}

  [[nodiscard]] State state() const { return state_; }
  [[nodiscard]] bool is_waiting() const {
    return state_ == State::kConfirming || state_ == State::kAsking;
  }
  [[nodiscard]] std::uint32_t attempt() const { return attempt_; }
  // When `handle_tick` will give up waiting.
  [[nodiscard]] Time deadline() const { return deadline_; }

  // The workload has been paused: a new attempt begins.
  void handle_paused();
  // True if the commit must now be sent.
  [[nodiscard]] bool handle_ready(std::uint32_t attempt);
  // An answer to a question. A Confirm counts as kCommitted, and an Abort as kNotCommitted.
  void handle_answer(std::uint32_t attempt, Answer answer);
  // The link broke or fell silent, or this end failed.
  void handle_break(Time now) { stop_by(now + timeout_, State::kAsking); }
  void handle_cancel(Time now) { stop_by(now + kCancelGrace, state_); }
  void handle_tick(Time now);

 private:
  void stop_by(Time deadline, State meanwhile);

  std::chrono::milliseconds timeout_;
  State state_ = State::kOwner;
  std::uint32_t attempt_ = 0;
  Time deadline_ = Time::max();
};

class DestinationHandover {
 public:
  [[nodiscard]] bool is_committed() const { return is_committed_; }
  // Whether the source may have given the workload up without learning what became of it.
  [[nodiscard]] bool may_be_asked() const { return ready_ > answered_; }
  // Whether the source has asked since the last attempt was loaded, and so has left the link.
  [[nodiscard]] bool was_asked() const { return answered_ != 0 && answered_ >= ready_; }

  // Memory and state of this attempt are in place. True if Ready must now be sent.
  [[nodiscard]] bool handle_loaded(std::uint32_t attempt);
  // True, at most once, if the workload must now run.
  [[nodiscard]] bool handle_commit(std::uint32_t attempt);
  // kCommitted or kNotCommitted; either holds for good.
  [[nodiscard]] Answer handle_question(std::uint32_t attempt);
  // Refuses the commit that may be on its way. Call it before sending Abort.
  void give_up();

 private:
  bool is_committed_ = false;
  // The latest attempt that was, in turn: declared ready, refused, and asked about.
  std::uint32_t ready_ = 0;
  std::uint32_t refused_ = 0;
  std::uint32_t answered_ = 0;
};

}  // namespace verbena::migration
