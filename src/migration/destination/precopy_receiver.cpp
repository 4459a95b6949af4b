#include "migration/destination/precopy_receiver.hpp"

#include "base/try.hpp"
#include "migration/transfer/region_sink.hpp"
#include "migration/transfer/tallies.hpp"

namespace verbena::migration {

using memory::PageRun;

PrecopyReceiver::PrecopyReceiver(session::ConnectionGroup& connections, Stats& stats,
                                 ReceivedPages& received)
    : connections_(connections),
      stats_(stats),
      received_(received),
      lanes_(connections, received.regions()) {}

Expected<> PrecopyReceiver::start(bool pin_all, std::uint8_t pushes,
                                  std::chrono::milliseconds timeout) {
  const rdma::ProtectionDomain& domain = *connections_.domain();
  const std::span<const memory::Region> regions = received_.regions();
  if (lanes_.codec().is_plain()) registrations_.emplace(domain, rdma::Access::kLocal);
  VERBENA_TRY(lanes_.start(timeout, pushes, [&] {
    return std::make_unique<RegionSink>(regions, registrations_ ? &*registrations_ : nullptr);
  }));
  if (!pin_all || !registrations_) return {};
  if (domain.device().pins) received_.huge_pages().expect_everything();
  for (const memory::Region& region : regions)
    VERBENA_TRY(registrations_->register_all(region.memory));
  return {};
}

Expected<> PrecopyReceiver::take(const Round& round) {
  if (!is_idle()) return violation("a new round before the last had landed");
  has_round_ = true;
  stats_.begin_round(round.size, round.dirty_rate);
  return {};
}

Expected<> PrecopyReceiver::take(const Offer& offer) {
  if (!has_round_ || offer.number != next_offer_) return violation("an offer out of turn");
  VERBENA_TRY(lanes_.check(offer));
  Offer work{.number = next_offer_++, .way = offer.way};
  for (const Extent& extent : offer.extents) {
    ReceivedPages::Pages& pages = received_.pages(extent.region);
    pages.offered.add(extent.pages);
    if (extent.kind == Extent::Kind::kData) {
      pages.maybe_data.add(extent.pages);
      work.extents.push_back(extent);
      continue;
    }
    pages.maybe_data.for_each_run(extent.pages, [&](PageRun stale) {
      work.extents.push_back({Extent::Kind::kZero, extent.region, stale});
    });
  }
  announce_data(offer);
  lanes_.submit(std::move(work), tally_of(offer, received_.regions()));
  return {};
}

void PrecopyReceiver::announce_data(const Offer& offer) {
  std::vector<memory::ByteRange> data;
  std::uint64_t end = 0;
  for (auto extent = offer.extents.begin(); extent != offer.extents.end();) {
    const std::uint32_t region = extent->region;
    const memory::ByteRange bytes = received_.regions()[region].grid.bytes_of(extent->pages);
    if (extent->kind == Extent::Kind::kData) data.push_back(bytes);
    end = std::max(end, bytes.end());
    ++extent;
    if (extent != offer.extents.end() && extent->region == region) continue;
    received_.huge_pages().expect(region, data, std::exchange(end, 0));
    data.clear();
  }
}

// Pages count as cleared only now, since the connections may break before a lane gets to them.
Expected<> PrecopyReceiver::acknowledge_landed() {
  for (const LanePool::InFlight& landed : VERBENA_TRY(lanes_.acknowledge_landed())) {
    for (const Extent& extent : landed.offer.extents) {
      if (extent.kind == Extent::Kind::kZero)
        received_.pages(extent.region).maybe_data.remove(extent.pages);
    }
    if (!is_of_the_state(landed.offer, received_.regions())) stats_.landed(landed.tally);
  }
  return {};
}

}  // namespace verbena::migration
