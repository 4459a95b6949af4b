#pragma once

#include <utility>

#include "base/clock.hpp"
#include "qemu/format/stream.hpp"

namespace verbena::qemu {

// When to approve the switchover. With the switchover-ack capability QEMU may wait for that, and
// nothing in the stream says so. Machine types before 11.1 take one approval, wanted or not. Later
// ones fail on an approval that no device has asked for, and a type without a version may be
// either. Those get one only if they are seen to wait: a QEMU with nothing left to send, and no
// leave to stop, begins sections as fast as it can, while one that has pages begins about twenty a
// second.
class SwitchoverAck {
 public:
  SwitchoverAck(const Outline& outline, Time now)
      : is_harmless_(outline.machine_version().value_or(kFirstToCount) < kFirstToCount),
        // QEMU also races at first, until it has measured the bandwidth.
        second_began_(now + std::chrono::seconds(1)) {}

  // Called as each section begins. It is true at most once.
  [[nodiscard]] bool handle_section(Time now) {
    if (now >= second_began_ + std::chrono::seconds(1)) {
      second_began_ = now;
      sections_ = 0;
    }
    if (now >= second_began_) ++sections_;
    return (is_harmless_ || sections_ > kMostSectionsInSecond) && !std::exchange(is_sent_, true);
  }

 private:
  static constexpr Version kFirstToCount{11, 1};
  static constexpr unsigned kMostSectionsInSecond = 200;

  bool is_harmless_;
  bool is_sent_ = false;
  Time second_began_;
  unsigned sections_ = 0;
};

}  // namespace verbena::qemu
