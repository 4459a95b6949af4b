#pragma once

#include "base/clock.hpp"
#include "qemu/format/stream.hpp"

namespace verbena::qemu {

// When to approve the switchover. With the switchover-ack capability QEMU may wait for that, and
// nothing in the stream says so. Machine types before 11.1 take one approval, wanted or not. Later
// ones wait for none, and fail if they get one. A type without a version may be either, so it gets
// one only if its migration has long since sent all the RAM once, and still does not end.
class SwitchoverAck {
 public:
  SwitchoverAck(std::optional<Version> machine, Clock::duration patience, Time now)
      : machine_(machine), patience_(patience), last_new_ram_(now) {}

  // Called after each section. It is true at most once.
  [[nodiscard]] bool handle_section(bool had_new_ram, Time now) {
    if (had_new_ram) last_new_ram_ = now;
    if (is_sent_) return false;
    is_sent_ = machine_ ? *machine_ < kFirstToCount : now >= last_new_ram_ + patience_;
    return is_sent_;
  }
  [[nodiscard]] bool was_guessed() const { return is_sent_ && !machine_; }

 private:
  static constexpr Version kFirstToCount{11, 1};

  std::optional<Version> machine_;
  Clock::duration patience_;
  Time last_new_ram_;
  bool is_sent_ = false;
};

}  // namespace verbena::qemu
