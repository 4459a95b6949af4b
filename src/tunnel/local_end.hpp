#pragma once

#include <poll.h>

#include <functional>
#include <string>
#include <vector>

#include "base/clock.hpp"
#include "errors/failure.hpp"

namespace verbena::tunnel {

// What a stream reads from and writes to at this end. The descriptors are the caller's, and do not
// block.
struct LocalEnd {
  std::string name;  // For messages.
  int input = -1;    // Without one, there is nothing to send.
  int output = -1;   // Without one, nothing may come.
  std::uint64_t most_output = UINT64_MAX;
  // The peer learns of the input's end only if the first succeeds, and that all has arrived only
  // if the second does.
  std::function<Expected<>()> on_input_end = [] { return Expected<>(); };
  std::function<Expected<>()> on_output_end = [] { return Expected<>(); };
};

// What the two directions of a stream wait for, besides the peer.
struct Wait {
  std::vector<pollfd> descriptors;
  Time until = Time::max();

  // True if the time has not come yet.
  bool is_before(Time time) {
    const bool is_early = Clock::now() < time;
    if (is_early) until = std::min(until, time);
    return is_early;
  }
};

}  // namespace verbena::tunnel
