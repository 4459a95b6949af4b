#pragma once

// Who owns the workload. Two copies never run, and the only copy of a page is never dropped.
// Neither machine does any I/O: events go in, and the driver does what comes out.

#include <cstdint>
#include <optional>
#include <variant>

#include "migration/protocol/messages.hpp"

namespace verbena::migration {

using session::Answer;

class SourceHandover {
 public:
  // One pause, from its start until the destination has taken the workload or refused it.
  struct Attempt {
    std::uint32_t number = 0;
    Mode ending = Mode::kPrecopy;  // Or kPostcopy.
  };

  struct Running {};              // The workload runs here.
  struct Paused : Attempt {};     // It is paused, and still the source's.
  struct Committed : Attempt {};  // It is given up: the commit is sent.
  struct Asking : Attempt {};     // The answer to the commit did not come, so the source asks.
  struct Serving {};              // It runs at the destination, which needs pages from here.
  struct Completed {};            // It runs there, whole.
  struct Failed {};               // It runs here, and the migration is over.
  struct InDoubt {                // The source gave up waiting. Only an operator can tell.
    bool has_run_there = false;
  };
  using Phase =
      std::variant<Running, Paused, Committed, Asking, Serving, Completed, Failed, InDoubt>;

  enum class Action {
    kNone,
    kSendCommit,
    kResume,    // The pause ends, and the workload goes on here.
    kEndPause,  // The pause ends, and the workload stays stopped here.
  };

  [[nodiscard]] const Phase& phase() const { return phase_; }
  template <class... Phases>
  [[nodiscard]] bool is() const {
    return (std::holds_alternative<Phases>(phase_) || ...);
  }
  [[nodiscard]] bool is_over() const { return is<Completed, Failed, InDoubt>(); }
  // Whether the workload is given up, and the outcome still to come.
  [[nodiscard]] bool awaits_outcome() const { return is<Committed, Asking, Serving>(); }
  // The number of the latest attempt.
  [[nodiscard]] std::uint32_t attempt() const { return attempts_; }

  // The running workload has been paused.
  void handle_paused(Mode ending);
  // Ready, Confirm or Complete. It fails for any that is out of turn.
  [[nodiscard]] Expected<Action> handle_message(const Message& message);
  // The work on the connections has failed. Unless `is_over`, the source then connects again.
  [[nodiscard]] Action handle_failure(const Failure& failure);
  // The answer to a question, or to a request for new connections.
  [[nodiscard]] Action handle_answer(Answer answer);
  // The destination cannot be reached any more.
  [[nodiscard]] Action give_up();

 private:
  Action enter(Phase next);

  Phase phase_;
  std::uint32_t attempts_ = 0;
};

class DestinationHandover {
 public:
  struct Receiving {};  // No commit can count.
  struct Loaded {       // Ready is sent, and the commit of this attempt would count.
    std::uint32_t attempt = 0;
  };
  struct Withdrawn {  // It would count no more, and the source may not know that.
    std::uint32_t attempt = 0;
  };
  struct Committed {};  // The workload runs here, and may lack pages.
  struct Completed {};  // It is whole.
  struct Told {};       // And the source has been told so in an answer.
  using Phase = std::variant<Receiving, Loaded, Withdrawn, Committed, Completed, Told>;

  [[nodiscard]] bool is_committed() const { return is<Committed, Completed, Told>(); }
  [[nodiscard]] bool is_complete() const { return is<Completed, Told>(); }
  // Whether the source may have given the workload up without learning how it ended.
  [[nodiscard]] bool may_be_asked() const { return is<Loaded, Withdrawn, Completed>(); }
  // An Abort drops the messages that wait for credit. If Confirm were among them, the source would
  // take the Abort for a refusal, and run the workload too.
  [[nodiscard]] bool may_abort(bool has_backlog) const { return !is_committed() || !has_backlog; }

  // The state of this attempt is loaded. True if Ready must now be sent.
  [[nodiscard]] bool handle_loaded(std::uint32_t attempt);
  // True, at most once, if the workload must now run.
  [[nodiscard]] bool handle_commit(std::uint32_t attempt);
  // Undoes the commit, of which the source has not been told; the workload has not run.
  void handle_refusal(std::uint32_t attempt);
  // After the commit: every page is here.
  void handle_complete();
  // The work on the connections has failed. True if the source is to be waited for.
  [[nodiscard]] bool handle_failure(const Failure& failure);
  // For a question or a request for new connections; nothing lets that request in. kNotCommitted
  // holds for good, and kCommitted can only turn into kCompleted.
  [[nodiscard]] std::optional<Answer> handle_greeting(const session::Greeting& greeting);
  // Refuses the commit that may be on its way. Call it before sending Abort.
  void give_up();

 private:
  template <class... Phases>
  [[nodiscard]] bool is() const {
    return (std::holds_alternative<Phases>(phase_) || ...);
  }

  Phase phase_;
  std::uint32_t refused_ = 0;  // This attempt and all before it are over.
};

}  // namespace verbena::migration
