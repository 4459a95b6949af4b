#pragma once

#include <cstdint>
#include <optional>

#include "migration/destination/received_pages.hpp"
#include "migration/transfer/lane_pool.hpp"
#include "rdma/registration_cache.hpp"
#include "session/connection_group.hpp"
#include "stats/stats.hpp"

namespace verbena::migration {

// The destination's side of precopy, on one group of connections. It has the lanes fetch each
// offer, and notes what the regions hold. The migrating thread uses it.
class PrecopyReceiver {
 public:
  PrecopyReceiver(session::ConnectionGroup& connections, Stats& stats, ReceivedPages& received);

  // Once the session has its lanes.
  Expected<> start(bool pin_all, std::uint8_t pushes, std::chrono::milliseconds timeout);
  Expected<> take(const Round& round);
  Expected<> take(const Offer& offer);
  Expected<> acknowledge_landed();

  [[nodiscard]] LanePool& lanes() { return lanes_; }
  [[nodiscard]] bool is_idle() const { return lanes_.is_idle(); }
  [[nodiscard]] std::uint64_t payload_in_flight() const { return lanes_.payload_in_flight(); }

 private:
  void announce_data(const Offer& offer);

  session::ConnectionGroup& connections_;
  Stats& stats_;
  ReceivedPages& received_;
  bool has_round_ = false;
  std::uint64_t next_offer_ = 0;
  std::optional<rdma::RegistrationCache> registrations_;  // Only for plain pages.
  LanePool lanes_;
};

}  // namespace verbena::migration
