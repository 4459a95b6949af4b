#pragma once

#include <memory>
#include <optional>
#include <variant>

#include "base/signals.hpp"
#include "migration/destination/postcopy_receiver.hpp"
#include "migration/destination/precopy_receiver.hpp"
#include "migration/destination/state_buffer.hpp"

namespace verbena::migration {

// What the destination takes in on one group of connections, up to the source's Finish. Each phase
// accepts only the messages that belong to it:
//
//   Copying --------------------------------- paused Round --> EndingInPrecopy
//      '-- Stale --> Switching -- Switch --> Switched -- paused Round --> EndingInPostcopy
//
// Pure postcopy starts at Switching. Without stale pages, Switch comes straight after Copying.
class Attempt {
 public:
  // The workload is paused, and its state follows.
  struct Ending {
    StateBuffer state;
    std::optional<memory::PageRun> state_to_come;  // If it comes in offers.
    std::optional<Finish> finish;
  };

  struct Switching {};
  struct Copying {
    std::unique_ptr<PrecopyReceiver> receiver;
  };
  struct Switched {
    std::unique_ptr<PostcopyReceiver> receiver;
  };
  struct EndingInPrecopy : Ending {
    // It stays until the end, so that deregistering the regions does not lengthen the pause.
    std::unique_ptr<PrecopyReceiver> receiver;
  };
  struct EndingInPostcopy : Ending {
    // While pages are missing and the caller's thread runs the protocol. A signal handler that
    // touched one could otherwise wait for it while holding a lock that the fault handler needs.
    std::optional<SignalsBlocked> signals_blocked;
    std::unique_ptr<PostcopyReceiver> receiver;
  };

  // What holds for every attempt of a migration.
  struct Setting {
    ReceivedPages& received;
    Stats& stats;
    Wishes wishes;
    Welcome welcome;
    std::uint64_t max_state_size = 0;
    std::chrono::milliseconds timeout{};
    std::function<Expected<>()> after_commit;  // As for PostcopyReceiver::prepare.
  };

  // Both outlive its use of the connections.
  Attempt(const Setting& setting, session::ConnectionGroup& connections)
      : setting_(setting), connections_(connections) {}

  Expected<> begin_precopy();
  // Takes a message, if one has come, and acknowledges what has landed.
  Expected<> advance(const std::optional<Message>& message);
  // Null until Finish has come, and all that was offered has landed.
  [[nodiscard]] const Ending* finished();

  // Each is null outside its phases.
  [[nodiscard]] PrecopyReceiver* precopy();
  [[nodiscard]] PostcopyReceiver* postcopy();
  [[nodiscard]] EndingInPostcopy* ending_in_postcopy() {
    return std::get_if<EndingInPostcopy>(&phase_);
  }

 private:
  Expected<> take(Copying& phase, const Message& message);
  Expected<> take(Switching& phase, const Message& message);
  Expected<> take(Switched& phase, const Message& message);
  Expected<> take(EndingInPrecopy& phase, const Message& message);
  Expected<> take(EndingInPostcopy& phase, const Message& message);
  Expected<> take_state(Ending& ending, LanePool& lanes, const Message& message) const;
  Expected<> take_state_offer(Ending& ending, LanePool& lanes, const Offer& offer) const;
  [[nodiscard]] Expected<> check_state_size(std::uint64_t size) const;

  const Setting& setting_;
  session::ConnectionGroup& connections_;
  std::variant<Switching, Copying, Switched, EndingInPrecopy, EndingInPostcopy> phase_;
};

}  // namespace verbena::migration
