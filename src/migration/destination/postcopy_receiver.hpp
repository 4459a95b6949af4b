#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "memory/postcopy/outage_fault_handler.hpp"
#include "migration/destination/fault_handler.hpp"
#include "migration/destination/postcopy_stats.hpp"
#include "migration/destination/postcopy_thread.hpp"
#include "migration/transfer/lane_pool.hpp"

namespace verbena::migration {

// The destination's side of postcopy: the missing pages, and the threads that fetch them. It
// outlasts a break. The migrating thread uses it until the commit, and `thread` from then on.
class PostcopyReceiver {
 public:
  PostcopyReceiver(std::span<const memory::Region> regions, Stats& stats,
                   std::chrono::milliseconds timeout)
      : regions_(regions), stats_(stats), timeout_(timeout) {}

  // Gets every thread, descriptor and buffer that postcopy needs, while the workload still runs at
  // the source. `after_commit` is the work of `thread`.
  Expected<> prepare(session::ConnectionGroup& connections,
                     std::function<Expected<>()> after_commit);
  [[nodiscard]] memory::Placer& placer() const { return arrivals_->placer(); }
  [[nodiscard]] PostcopyThread& thread() { return *thread_; }

  // Starts the fault handler and the lanes on these connections.
  Expected<> attach(session::ConnectionGroup& connections, bool is_committed);
  [[nodiscard]] bool is_attached() const { return fault_handler_ != nullptr; }
  [[nodiscard]] FaultHandler& fault_handler() const { return *fault_handler_; }
  [[nodiscard]] LanePool& lanes() { return *lanes_; }
  Expected<> take(const Offer& offer);
  // Acknowledges and counts what has arrived. True if there was anything.
  Expected<bool> poll();
  // Stops them again, and returns the payload that was in flight.
  std::uint64_t detach();
  // After the commit and `detach`: keeps serving the faults that need no source.
  void cover_outage() { outage_handler_->set_active(true); }
  // No page is missing any more, so the counts are final and the regions need not be watched.
  void release();

 private:
  bool count_arrivals();

  const std::span<const memory::Region> regions_;
  Stats& stats_;
  const std::chrono::milliseconds timeout_;
  // Made in this order, and destroyed in reverse.
  std::optional<PostcopyStats> arrivals_;
  std::unique_ptr<memory::OutageFaultHandler> outage_handler_;
  std::optional<PostcopyThread> thread_;
  // These last as long as one group of connections.
  std::unique_ptr<FaultHandler> fault_handler_;
  std::optional<LanePool> lanes_;
};

}  // namespace verbena::migration
