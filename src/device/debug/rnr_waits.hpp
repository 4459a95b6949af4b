#pragma once

#include <cstdint>
#include <string>

#include "device/os/reactor.hpp"

namespace verbena::device {

// For VERBENA_CHECK: one queue pair's requests that had to wait for a receive. The device retries
// them sooner than an adapter would, which hides what they cost. The queue pair's mutex guards it.
class RnrWaits {
 public:
  // A request was refused, and will be tried again. `waited` is the time since its first refusal.
  void note(const std::string& queue_pair, bool is_first_refusal, Clock::duration waited,
            Clock::duration timer);
  // Gives the total, if there were any, and starts anew.
  void report();
  // The same for the queue pairs that the program has not destroyed.
  static void report_at_exit();

 private:
  std::string queue_pair_;         // Empty while there is nothing to report.
  Clock::duration latest_cost_{};  // Of the request that waits, or waited last.
};

}  // namespace verbena::device
