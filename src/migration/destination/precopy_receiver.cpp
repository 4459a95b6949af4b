#include "migration/destination/precopy_receiver.hpp"

#include "base/try.hpp"
#include "migration/protocol/bounds.hpp"
#include "migration/transfer/decryptor.hpp"
#include "migration/transfer/tallies.hpp"

namespace verbena::migration {
namespace {

using memory::PageRun;

// Pages are read straight into the region. For a file, or memory that the device or the
// budget will not have registered, they pass through the lane's staging buffer.
class DirectLane final : public Lane {
 public:
  DirectLane(std::span<const memory::Region> regions, rdma::RegistrationCache& registrations,
             rdma::Buffer staging)
      : regions_(regions), registrations_(registrations), staging_(std::move(staging)) {}

  Result<> land(const Offer& offer, rdma::Reader& reader) override {
    for (const Extent& extent : offer.extents) {
      VERBENA_TRY(extent.kind == Extent::Kind::kData ? fetch(extent, reader)
                                                     : regions_[extent.region].clear(extent.pages));
    }
    return finish(reader);
  }

 private:
  struct Staged {
    const memory::Region* region;
    std::uint64_t offset;
    std::span<std::byte> bytes;
  };

  Result<> fetch(const Extent& extent, rdma::Reader& reader) {
    const memory::Region& region = regions_[extent.region];
    const memory::ByteRange whole = region.grid.bytes_of(extent.pages);
    for (std::uint64_t at = whole.offset; at < whole.end();) {
      const rdma::RemoteAddress source{extent.address + (at - whole.offset), extent.rkey};
      std::span<std::byte> target;
      std::uint32_t key = staging_.lkey();
      if (const ibv_mr* registration = lease(region, {at, whole.end() - at}, target)) {
        key = registration->lkey;
      } else {
        if (staging_used_ == kStagingSize) VERBENA_TRY(finish(reader));
        target = stage(region, {at, whole.end() - at});
      }
      VERBENA_TRY(reader.read(target, key, source));
      at += target.size();
    }
    return {};
  }

  // Registers the front of `wanted` until the next `finish`, and makes that the target.
  const ibv_mr* lease(const memory::Region& region, memory::ByteRange wanted,
                      std::span<std::byte>& target) {
    if (region.is_file()) return nullptr;
    const std::span<std::byte> chunk = registrations_.around(region.memory, wanted.offset);
    target = chunk.subspan(&region.memory[wanted.offset] - chunk.data());
    target = target.first(std::min(target.size(), wanted.size));
    if (leases_.empty() || leases_.back()->addr != chunk.data()) {
      rdma::RegistrationCache::Lease lease = registrations_.lease(chunk, target.size());
      if (!lease) return nullptr;
      leases_.push_back(std::move(lease));
    }
    return leases_.back().get();
  }

  // Finds space for the front of `wanted`.
  std::span<std::byte> stage(const memory::Region& region, memory::ByteRange wanted) {
    const std::span<std::byte> space = staging_.bytes().subspan(
        staging_used_, std::min(wanted.size, kStagingSize - staging_used_));
    staging_used_ += space.size();
    staged_.push_back({&region, wanted.offset, space});
    return space;
  }

  Result<> finish(rdma::Reader& reader) {
    VERBENA_TRY(reader.finish());
    for (const Staged& it : staged_) VERBENA_TRY(it.region->write(it.offset, it.bytes));
    staged_.clear();
    leases_.clear();
    staging_used_ = 0;
    return {};
  }

  const std::span<const memory::Region> regions_;
  rdma::RegistrationCache& registrations_;
  const rdma::Buffer staging_;
  std::vector<Staged> staged_;
  std::size_t staging_used_ = 0;
  std::vector<rdma::RegistrationCache::Lease> leases_;
};

// Encrypted pages are opened into the region. What fails to open is not acknowledged, and so is
// either sent again or never used.
class OpeningLane final : public Lane {
 public:
  OpeningLane(std::span<const memory::Region> regions, Decryptor decryptor)
      : regions_(regions), decryptor_(std::move(decryptor)) {}

  Result<> land(const Offer& offer, rdma::Reader& reader) override {
    for (const Extent& extent : offer.extents) {
      if (extent.kind == Extent::Kind::kZero) {
        VERBENA_TRY(regions_[extent.region].clear(extent.pages));
      }
    }
    return decryptor_.fetch(
        offer, reader, [this](const Extent& extent, std::span<std::byte> bytes) {
          const memory::Region& region = regions_[extent.region];
          if (!region.is_file())
            return decryptor_.open(extent, bytes, region.bytes_of(extent.pages));
          return decryptor_.open(extent, bytes, bytes).and_then([&] {
            return region.write(region.grid.bytes_of(extent.pages).offset, bytes);
          });
        });
  }

 private:
  const std::span<const memory::Region> regions_;
  Decryptor decryptor_;
};

}  // namespace

PrecopyReceiver::PrecopyReceiver(ConnectionGroup& connections, const rdma::Waiter& waiter,
                                 Stats& stats, ReceivedPages& received)
    : connections_(connections), stats_(stats), received_(received), lanes_(connections, waiter) {}

Result<> PrecopyReceiver::start(bool pin_all, std::chrono::milliseconds timeout) {
  const rdma::ProtectionDomain& domain = *connections_.domain();
  const std::span<const memory::Region> regions = received_.regions();
  if (const std::optional<Key>& key = connections_.page_key()) {
    return lanes_.start(timeout, [&]() -> Result<std::unique_ptr<Lane>> {
      return std::make_unique<OpeningLane>(regions,
                                           VERBENA_TRY(Decryptor::create(domain, *key, regions)));
    });
  }
  rdma::RegistrationCache& registrations = registrations_.emplace(domain, rdma::Access::kLocal);
  const auto make_lane = [&]() -> Result<std::unique_ptr<Lane>> {
    return std::make_unique<DirectLane>(
        regions, registrations,
        VERBENA_TRY(rdma::Buffer::create(domain, Lane::kStagingSize, rdma::Access::kLocal)));
  };
  VERBENA_TRY(lanes_.start(timeout, make_lane));
  if (!pin_all) return {};
  if (domain.device().pins) received_.huge_pages().expect_everything();
  for (const memory::Region& region : regions)
    VERBENA_TRY(registrations.register_all(region.memory));
  return {};
}

Result<> PrecopyReceiver::take(const Round& round) {
  if (!is_idle()) return violation("a new round before the last had landed");
  has_round_ = true;
  stats_.begin_round(round.size, round.dirty_rate);
  return {};
}

Result<> PrecopyReceiver::take(const Offer& offer) {
  if (!has_round_ || offer.number != next_offer_++ || in_flight_.size() == kMaxOffersInFlight) {
    return violation("an offer out of turn");
  }
  Offer work{.number = offer.number};
  std::vector<Extent> being_cleared;
  for (const Extent& extent : offer.extents) {
    VERBENA_TRY(check_offered(received_.regions(), extent, connections_.page_key().has_value()));
    ReceivedPages::Pages& pages = received_.pages(extent.region);
    pages.offered.add(extent.pages);
    if (extent.kind == Extent::Kind::kData) {
      pages.maybe_data.add(extent.pages);
      work.extents.push_back(extent);
      continue;
    }
    pages.maybe_data.for_each_run(extent.pages, [&](PageRun stale) {
      work.extents.push_back(
          being_cleared.emplace_back(Extent{Extent::Kind::kZero, extent.region, stale}));
    });
  }
  announce_data(offer);
  in_flight_[offer.number] = {tally_of(offer, received_.regions()), std::move(being_cleared)};
  lanes_.submit(std::move(work));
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

// Pages count as cleared only now, since the link may break before a lane gets to them.
Result<> PrecopyReceiver::acknowledge_landed() {
  for (const std::uint64_t number : VERBENA_TRY(lanes_.acknowledge_landed())) {
    const InFlight landed = std::move(in_flight_.extract(number).mapped());
    for (const Extent& extent : landed.being_cleared) {
      received_.pages(extent.region).maybe_data.remove(extent.pages);
    }
    stats_.landed(landed.tally);
  }
  return {};
}

std::uint64_t PrecopyReceiver::payload_in_flight() const {
  std::uint64_t payload = 0;
  for (const auto& [number, offer] : in_flight_) payload += offer.tally.payload;
  return payload;
}

}  // namespace verbena::migration
