#pragma once

#include <array>
#include <atomic>

#include "device/debug/fault_spec.hpp"

namespace verbena::device::faults {

// This process's faults, from VERBENA_FAULTS and VERBENA_SEED, and how often each has fired. Any
// thread may use it.
class Plan {
 public:
  // Null if there are none. A mistake in them is named, and refuses the call.
  static Plan* instance();
  // Says which never fired, unless `verbena run` does so for all the command's processes.
  static void report_at_exit();

  Plan();

  [[nodiscard]] const std::vector<Fault>& faults() const { return faults_; }
  // False for one that names another process or rank.
  [[nodiscard]] bool concerns_this_process(const Fault& fault) const;
  [[nodiscard]] std::uint64_t seed() const { return seed_; }
  // Numbers the queue pairs from 1, in the order in which they are made.
  std::uint64_t next_queue_pair() { return ++queue_pairs_; }

  // False if it has fired as often as it may. `occasion` is for the user.
  bool fire(const Fault& fault, std::uint32_t track, const std::string& occasion);

 private:
  std::vector<Fault> faults_;
  std::vector<bool> is_own_;  // Parallel to the faults.
  std::string mistake_;
  std::uint64_t seed_ = 0;
  std::atomic<std::uint64_t> queue_pairs_ = 0;
  std::array<std::atomic<std::uint64_t>, kMaxFaults> firings_{};
  std::atomic<bool> is_announced_ = false;
};

}  // namespace verbena::device::faults
