#pragma once

#include <cstdint>
#include <map>
#include <optional>

#include "migration/destination/received_pages.hpp"
#include "migration/transfer/lane_pool.hpp"
#include "rdma/registration_cache.hpp"
#include "session/connection_group.hpp"
#include "stats/stats.hpp"

namespace verbena::migration {

// The destination's side of precopy, on one link: checks each offer, has the lanes fetch it, and
// acknowledges it once it has landed. The migrating thread uses it.
class PrecopyReceiver {
 public:
  PrecopyReceiver(ConnectionGroup& connections, const rdma::Waiter& waiter, Stats& stats,
                  ReceivedPages& received);

  // Once the session has its lanes.
  Result<> start(bool pin_all, std::chrono::milliseconds timeout);
  Result<> take(const Round& round);
  Result<> take(const Offer& offer);
  Result<> acknowledge_landed();

  [[nodiscard]] bool is_idle() const { return in_flight_.empty(); }
  [[nodiscard]] std::uint64_t payload_in_flight() const;

 private:
  struct InFlight {
    Tally tally;
    std::vector<Extent> being_cleared;
  };

  void announce_data(const Offer& offer);

  ConnectionGroup& connections_;
  Stats& stats_;
  ReceivedPages& received_;
  bool has_round_ = false;
  std::uint64_t next_offer_ = 0;
  std::map<std::uint64_t, InFlight> in_flight_;
  std::optional<rdma::RegistrationCache> registrations_;  // Unless pages are encrypted.
  LanePool lanes_;
};

}  // namespace verbena::migration
