#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "migration/lanes.hpp"
#include "migration/meter.hpp"
#include "migration/session.hpp"
#include "verbena/destination.hpp"

namespace verbena::migration {

// The destination's side of the data path: checks each offer, has the lanes fetch it, and
// acknowledges it once it has landed. The migrating thread uses it.
class Inflow {
 public:
  // `places` runs parallel to `regions`.
  Inflow(Session& session, const rdma::Waiter& waiter, Meter& meter,
         std::vector<memory::Region> regions, std::span<const DestinationRegion> places);

  // Once the session has its lanes.
  Result<> start(bool pin_all, std::chrono::milliseconds timeout);
  Result<> take(const Round& round);
  Result<> take(const Offer& offer);
  Result<> acknowledge_landed();

  [[nodiscard]] bool is_idle() const { return in_flight_.empty(); }
  // Whether every page has been offered at least once.
  [[nodiscard]] bool is_whole() const;

 private:
  struct Pages {
    memory::PageSet offered;
    memory::PageSet maybe_data;  // The rest are known to read as zeros.
  };

  Session& session_;
  Meter& meter_;
  const std::vector<memory::Region> regions_;
  std::vector<Pages> pages_;
  bool has_round_ = false;
  std::uint64_t next_offer_ = 0;
  std::map<std::uint64_t, Tally> in_flight_;
  Lanes lanes_;
};

}  // namespace verbena::migration
