#pragma once

#include <cstdint>
#include <span>

#include "migration/outflow.hpp"

namespace verbena::migration {

// The rounds of a migration, as the source runs them.
class Precopy {
 public:
  Precopy(Outflow& outflow, memory::Tracker& tracker, std::span<const memory::Region> regions,
          Meter& meter, const SendOptions& options);

  // Runs rounds beside the workload, and returns when it is time to pause it.
  Result<> converge();
  // With the workload paused: offers the rest, and does not wait for it to land.
  Result<> offer_rest();

 private:
  Result<Convergence::Verdict> run_round();
  Result<Error> explain_divergence();
  [[nodiscard]] std::uint64_t dirty_bytes() const;
  [[nodiscard]] std::uint64_t dirty_data_bytes() const;
  [[nodiscard]] Round next_round(bool is_paused) const;

  Outflow& outflow_;
  memory::Tracker& tracker_;
  const std::span<const memory::Region> regions_;
  Meter& meter_;
  const SendOptions& options_;
  Convergence convergence_;
  std::uint64_t left_by_last_round_ = 0;
};

}  // namespace verbena::migration
