#pragma once

#include <map>

#include "migration/destination/postcopy_stats.hpp"
#include "migration/transfer/lane_pool.hpp"

namespace verbena::migration {

// The destination's side of postcopy's stream, on one link: the lanes fetch the offered pages that
// are still missing. The migrating thread uses it.
class Backfill {
 public:
  Backfill(Session& session, const rdma::Waiter& waiter, std::span<const memory::Region> regions,
           Arrivals& arrivals)
      : session_(session),
        regions_(regions),
        arrivals_(arrivals),
        lanes_(session, waiter, [&placer = arrivals.placer()] { return placer.is_faulting(); }) {}

  Result<> start(std::chrono::milliseconds timeout);
  Result<> take(const Offer& offer);
  Result<> acknowledge_landed();
  [[nodiscard]] std::uint64_t payload_in_flight() const;

 private:
  Session& session_;
  const std::span<const memory::Region> regions_;
  Arrivals& arrivals_;
  std::map<std::uint64_t, std::uint64_t> in_flight_;  // Each offer's payload.
  Lanes lanes_;
};

}  // namespace verbena::migration
