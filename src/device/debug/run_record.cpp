#include "device/debug/run_record.hpp"

#include "device/os/fork.hpp"

namespace verbena::device {

RunRecord* RunRecord::of_this_process() {
  struct Own {
    RunRecord* record = map();
    std::atomic<bool> is_counted = false;
  };
  Own& own = per_process<Own>();
  if (own.record != nullptr && !own.is_counted.exchange(true)) ++own.record->processes;
  return own.record;
}

}  // namespace verbena::device
