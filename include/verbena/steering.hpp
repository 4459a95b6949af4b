#pragma once

#include <chrono>
#include <cstdint>
#include <memory>

namespace verbena {

// Changes a migration while it runs. Put a copy in `SendOptions::steering`, and keep another.
//
// All copies share one state. Any thread or hook may call these, but no signal handler, and they
// never wait for the migration. What they ask for stays in force, also in a migration that starts
// later, so make a new Steering for each.
class Steering {
 public:
  Steering();
  // Moving copies too, so that no Steering is ever empty.
  Steering(const Steering&) = default;
  Steering& operator=(const Steering&) = default;
  ~Steering() = default;

  // Replaces `SendOptions::max_bandwidth` at once, in any phase. Zero is no limit.
  void set_max_bandwidth(std::uint64_t bytes_per_second) const;
  // Replaces `SendOptions::max_downtime`, from the end of the current round.
  void set_max_downtime(std::chrono::microseconds time) const;
  // Cuts the current round short and switches to postcopy, unless the engine has already chosen to
  // pause. The call is the source's consent, even in Mode::kPrecopy; the destination's mode must
  // allow postcopy too. If postcopy is not possible, the log says why, and precopy goes on.
  void start_postcopy() const;

 private:
  friend class Limits;
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace verbena
