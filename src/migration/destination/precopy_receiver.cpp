#include "migration/destination/precopy_receiver.hpp"

#include "base/try.hpp"
#include "migration/transfer/tallies.hpp"

namespace verbena::migration {
namespace {

using memory::PageRun;

// Plain pages are read straight into the region, and others are decoded into it. For a file, or
// memory that the device or the budget will not have registered, they are copied out of staging.
// What fails to decode is not acknowledged, and so is either sent again or never used.
class RegionSink final : public PageSink {
 public:
  RegionSink(std::span<const memory::Region> regions, rdma::RegistrationCache* registrations)
      : regions_(regions), registrations_(registrations) {}

  Expected<> clear(const PageRange& zeros) override {
    return regions_[zeros.region].clear(zeros.pages);
  }

  std::optional<Target> find_target(const Part& part) override {
    const memory::Region& region = regions_[part.region];
    if (region.is_file()) return std::nullopt;
    const std::span<std::byte> chunk = registrations_->around(region.memory, part.bytes.offset);
    std::span<std::byte> bytes = chunk.subspan(&region.memory[part.bytes.offset] - chunk.data());
    bytes = bytes.first(std::min(bytes.size(), part.bytes.size));
    if (!last_lease_ || last_lease_->addr != chunk.data()) {
      last_lease_ = registrations_->lease(chunk, bytes.size());
    }
    if (!last_lease_) return std::nullopt;
    return Target{bytes, last_lease_->lkey, last_lease_};
  }

  Expected<std::span<std::byte>> find_space(const Part& part,
                                            std::span<std::byte> staged) override {
    const memory::Region& region = regions_[part.region];
    return region.is_file() ? staged : region.memory.subspan(part.bytes.offset, part.bytes.size);
  }

  Expected<> store(const Part& part, std::span<std::byte> plain) override {
    const memory::Region& region = regions_[part.region];
    if (!region.is_file() && plain.data() == &region.memory[part.bytes.offset]) return {};
    return region.write(part.bytes.offset, plain);
  }

  Expected<> flush() override { return last_lease_.reset(), Expected<>(); }

 private:
  const std::span<const memory::Region> regions_;
  rdma::RegistrationCache* const registrations_;  // Null unless pages are plain.
  rdma::RegistrationCache::Lease last_lease_;
};

}  // namespace

PrecopyReceiver::PrecopyReceiver(session::ConnectionGroup& connections, Stats& stats,
                                 ReceivedPages& received)
    : connections_(connections),
      stats_(stats),
      received_(received),
      lanes_(connections, received.regions()) {}

Expected<> PrecopyReceiver::start(bool pin_all, std::chrono::milliseconds timeout) {
  const rdma::ProtectionDomain& domain = *connections_.domain();
  const std::span<const memory::Region> regions = received_.regions();
  if (lanes_.codec().is_plain()) registrations_.emplace(domain, rdma::Access::kLocal);
  VERBENA_TRY(lanes_.start(timeout, [&] {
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
  Offer work{.number = next_offer_++};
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
    stats_.landed(landed.tally);
  }
  return {};
}

}  // namespace verbena::migration
