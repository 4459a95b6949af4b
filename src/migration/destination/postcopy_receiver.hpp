#pragma once

#include <map>

#include "migration/destination/postcopy_stats.hpp"
#include "migration/transfer/lane_pool.hpp"

namespace verbena::migration {

// The destination's side of postcopy's stream, on one link: the lanes fetch the offered pages that
// are still missing. The migrating thread uses it.
class PostcopyReceiver {
 public:
  PostcopyReceiver(ConnectionGroup& connections, const rdma::Waiter& waiter,
                   std::span<const memory::Region> regions, PostcopyStats& postcopy_stats)
      : connections_(connections),
        regions_(regions),
        postcopy_stats_(postcopy_stats),
        lanes_(connections, waiter,
               [&placer = postcopy_stats.placer()] { return placer.is_faulting(); }) {}

  Result<> start(std::chrono::milliseconds timeout);
  Result<> take(const Offer& offer);
  Result<> acknowledge_landed();
  [[nodiscard]] std::uint64_t payload_in_flight() const;

 private:
  ConnectionGroup& connections_;
  const std::span<const memory::Region> regions_;
  PostcopyStats& postcopy_stats_;
  std::map<std::uint64_t, std::uint64_t> in_flight_;  // Each offer's payload.
  LanePool lanes_;
};

}  // namespace verbena::migration
