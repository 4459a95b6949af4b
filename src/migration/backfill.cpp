#include "migration/backfill.hpp"

#include "migration/holdings.hpp"
#include "migration/tallies.hpp"

namespace verbena::migration {
namespace {

using memory::PageRun;
using memory::Placer;

// Pages cannot be read into place: a missing one would fault. So they are staged, and a whole huge
// page is then moved in, which keeps it huge and saves a copy. The rest are copied.
class PlacingLane final : public Lane {
 public:
  // A device that pins would go on writing to a page that had been moved away.
  static Result<std::unique_ptr<Lane>> create(const rdma::Domain& domain, Arrivals& arrivals) {
    const auto access = rdma::Access::kLocal;
    auto lane = std::make_unique<PlacingLane>(
        arrivals, VERBENA_TRY(rdma::Buffer::create(domain, kCopySize, access)));
    if (!domain.device().pins) {
      lane->movable_ =
          VERBENA_TRY(rdma::Buffer::create(domain, memory::kHugePage, access, memory::kHugePage));
    }
    return lane;
  }

  PlacingLane(Arrivals& arrivals, rdma::Buffer copied)
      : arrivals_(arrivals), copied_(std::move(copied)) {}

  Result<> land(const Offer& offer, rdma::Reader& reader) override {
    for (const Extent& extent : offer.extents) {
      VERBENA_TRY(extent.kind == Extent::Kind::kData
                      ? fetch(extent, reader)
                      : arrivals_.place_zeros({extent.region, extent.pages}, kInTurn));
    }
    return place_copies(reader);
  }

 private:
  static constexpr auto kInTurn = Arrivals::Turn::kInTurn;
  static constexpr std::size_t kCopySize = 512 << 10;
  struct Staged {
    Placer::Spot spot;
    std::span<std::byte> bytes;
  };

  Result<> fetch(const Extent& extent, rdma::Reader& reader) {
    const std::size_t page = memory::page_size();
    const Placer::Area& area = arrivals_.placer().area(extent.region);
    for (PageRun rest = extent.pages; !rest.empty();) {
      PageRun run = arrivals_.placer().first_missing({extent.region, rest});
      if (run.empty()) break;
      const std::size_t into_huge_page = (area.address + run.first * page) % memory::kHugePage;
      run.count = std::min(run.count, (memory::kHugePage - into_huge_page) / page);
      const rdma::RemoteAddress source{extent.address + (run.first - extent.pages.first) * page,
                                       extent.key};
      if (movable_ && area.takes_moves && run.count * page == memory::kHugePage) {
        VERBENA_TRY(reader.read(movable_->bytes(), movable_->local_key(), source));
        VERBENA_TRY(reader.finish());
        VERBENA_TRY(arrivals_.place({extent.region, run}, movable_->bytes(), kInTurn,
                                    Placer::Handing::kMove));
      } else {
        if (used_ == kCopySize) VERBENA_TRY(place_copies(reader));
        run.count = std::min(run.count, (kCopySize - used_) / page);
        const std::span<std::byte> space = copied_.bytes().subspan(used_, run.count * page);
        used_ += space.size();
        staged_.push_back({{extent.region, run}, space});
        VERBENA_TRY(reader.read(space, copied_.local_key(), source));
      }
      rest = PageRun::between(run.end(), rest.end());
    }
    return {};
  }

  Result<> place_copies(rdma::Reader& reader) {
    VERBENA_TRY(reader.finish());
    for (const Staged& it : staged_) VERBENA_TRY(arrivals_.place(it.spot, it.bytes, kInTurn));
    staged_.clear();
    used_ = 0;
    return {};
  }

  Arrivals& arrivals_;
  const rdma::Buffer copied_;
  std::optional<rdma::Buffer> movable_;
  std::vector<Staged> staged_;
  std::size_t used_ = 0;
};

}  // namespace

Result<> Backfill::start(std::chrono::milliseconds timeout) {
  return lanes_.start(timeout,
                      [this] { return PlacingLane::create(*session_.domain(), arrivals_); });
}

Result<> Backfill::take(const Offer& offer) {
  if (in_flight_.size() == kMaxOffersInFlight || in_flight_.contains(offer.number)) {
    return violation("an offer out of turn");
  }
  for (const Extent& extent : offer.extents) {
    VERBENA_TRY(check_within(regions_, extent.region, extent.pages));
  }
  in_flight_[offer.number] = tally_of(offer, regions_).payload;
  lanes_.submit(offer);
  return {};
}

Result<> Backfill::acknowledge_landed() {
  for (const auto number : VERBENA_TRY(lanes_.acknowledge_landed())) in_flight_.erase(number);
  return {};
}

std::uint64_t Backfill::payload_in_flight() const {
  std::uint64_t sum = 0;
  for (const auto& [number, payload] : in_flight_) sum += payload;
  return sum;
}

}  // namespace verbena::migration
