#pragma once

#include "device/os/reactor.hpp"
#include "device/verbs/polling.hpp"

namespace verbena::device {

// A peer's WRITEs, READs and atomics give the program no cause to poll, so each would wake a
// worker. While they come close together, that worker stays and polls instead. It does not yield,
// which could cost it a whole time slice. If it thereby keeps the peer from a core, nothing comes,
// and the policy soon stops it. The thread that serves the source uses it.
class Lingering {
 public:
  // `set_quiet` says whether input is to wake nobody. `read` is false if there was none.
  void run(auto set_quiet, auto read, auto must_leave) {
    if (!policy_.should_spin()) return;
    const Seat seat;
    if (!seat.is_ours) return;
    set_quiet(true);
    try {
      poll_while_input_comes(read, must_leave);
    } catch (...) {
      set_quiet(false);
      throw;
    }
    set_quiet(false);
  }

 private:
  void poll_while_input_comes(auto read, auto must_leave) {
    Clock::time_point last_input = Clock::now();
    const Clock::time_point turn_ends = last_input + kTurn;
    while (last_input < turn_ends && !must_leave()) {
      if (read()) {
        last_input = Clock::now();
        policy_.note(true);
      } else if (Clock::now() - last_input > kLongestSilence) {
        policy_.note(false);
        break;
      }
    }
  }

  static constexpr auto kLongestSilence = std::chrono::microseconds(50);
  static constexpr auto kTurn = std::chrono::milliseconds(4);

  // Only one worker lingers, so that the others are free for other input and for timers.
  struct Seat {
    struct Taken : std::atomic<bool> {};

    Seat() = default;
    Seat(const Seat&) = delete;
    Seat& operator=(const Seat&) = delete;
    ~Seat() {
      if (is_ours) per_process<Taken>().store(false);
    }

    const bool is_ours = !per_process<Taken>().exchange(true);
  };

  SpinPolicy policy_;
};

}  // namespace verbena::device
