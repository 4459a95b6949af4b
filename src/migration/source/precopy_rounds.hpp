#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "migration/protocol/convergence.hpp"
#include "migration/source/precopy_sender.hpp"

namespace verbena::migration {

// The rounds of a migration, as the source runs them.
class PrecopyRounds {
 public:
  PrecopyRounds(memory::Tracker& tracker, std::span<const memory::Region> regions, Stats& stats,
                const Source& source, const SendOptions& options);

  // Has the tracker verify the pages that may be written through a pin, and logs why.
  Expected<> look_for_pins();
  // Runs rounds beside the workload. True when it is time to pause it, and false when it is time
  // for postcopy, which it never is if there is an obstacle.
  Expected<bool> converge(PrecopySender& precopy_sender,
                          const std::optional<std::string>& postcopy_obstacle);
  // With the workload paused: offers the rest, and does not wait for it to land.
  Expected<> offer_rest(PrecopySender& precopy_sender);
  void lift_throttle();

 private:
  void follow_steering(PrecopySender& precopy_sender);
  Expected<Convergence::Verdict> run_round(PrecopySender& precopy_sender);
  Expected<> offer_dirty(PrecopySender& precopy_sender, const std::optional<PageRange>& probe);
  [[nodiscard]] std::optional<PageRange> last_dirty_page() const;
  Expected<> time_one_page(PrecopySender& precopy_sender, const PageRange& page);
  void warn_of_long_pause() const;
  Expected<Failure> explain_divergence(PrecopySender& precopy_sender);
  [[nodiscard]] std::uint64_t dirty_bytes() const;
  [[nodiscard]] std::uint64_t dirty_data_bytes() const;
  [[nodiscard]] Round next_round(bool is_paused) const;

  memory::Tracker& tracker_;
  const std::span<const memory::Region> regions_;
  Stats& stats_;
  const Source& source_;
  const SendOptions& options_;
  const Limits limits_{options_};
  Convergence convergence_;
  std::optional<std::string> postcopy_obstacle_;
  bool is_told_to_switch_ = false;  // By the Steering, and nothing stands in the way.
  bool has_declined_switch_ = false;
  std::uint64_t left_by_last_round_ = 0;
};

}  // namespace verbena::migration
