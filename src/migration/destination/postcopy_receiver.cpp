#include "migration/destination/postcopy_receiver.hpp"

#include "migration/protocol/bounds.hpp"
#include "migration/transfer/decryptor.hpp"
#include "migration/transfer/tallies.hpp"

namespace verbena::migration {
namespace {

using memory::PageRun;
using memory::Placer;

constexpr auto kInTurn = PostcopyStats::Turn::kInTurn;

// Pages cannot be read into place: a missing one would fault. So they are staged, and a whole huge
// page is then moved in, which keeps it huge and saves a copy. The rest are copied.
class PlacingLane final : public Lane {
 public:
  PlacingLane(const rdma::ProtectionDomain& domain, PostcopyStats& postcopy_stats,
              rdma::Buffer copied)
      : domain_(domain), postcopy_stats_(postcopy_stats), copied_(std::move(copied)) {}

  Result<> land(const Offer& offer, rdma::Reader& reader) override {
    for (const Extent& extent : offer.extents) {
      VERBENA_TRY(extent.kind == Extent::Kind::kData
                      ? fetch(extent, reader)
                      : postcopy_stats_.place_zeros({extent.region, extent.pages}, kInTurn));
    }
    return place_copies(reader);
  }

 private:
  struct Staged {
    Placer::Spot spot;
    std::span<std::byte> bytes;
  };

  Result<> fetch(const Extent& extent, rdma::Reader& reader) {
    const std::size_t page = memory::page_size();
    const Placer::Area& area = postcopy_stats_.placer().area(extent.region);
    for (PageRun rest = extent.pages; !rest.empty();) {
      PageRun run = postcopy_stats_.placer().first_missing({extent.region, rest});
      if (run.empty()) break;
      const std::size_t into_huge_page = (area.address + run.first * page) % memory::kHugePage;
      run.count = std::min(run.count, (memory::kHugePage - into_huge_page) / page);
      const rdma::RemoteAddress source{extent.address + (run.first - extent.pages.first) * page,
                                       extent.rkey};
      if (area.takes_moves && run.count * page == memory::kHugePage && can_move()) {
        VERBENA_TRY(reader.read(movable_->bytes(), movable_->lkey(), source));
        VERBENA_TRY(reader.finish());
        VERBENA_TRY(postcopy_stats_.place({extent.region, run}, movable_->bytes(), kInTurn,
                                          Placer::Handing::kMove));
      } else {
        if (used_ == kStagingSize) VERBENA_TRY(place_copies(reader));
        run.count = std::min(run.count, (kStagingSize - used_) / page);
        const std::span<std::byte> space = copied_.bytes().subspan(used_, run.count * page);
        used_ += space.size();
        staged_.push_back({{extent.region, run}, space});
        VERBENA_TRY(reader.read(space, copied_.lkey(), source));
      }
      rest = PageRun::between(run.end(), rest.end());
    }
    return {};
  }

  // The buffer is asked for late and once: locked memory goes first to those that must exist.
  bool can_move() {
    if (!std::exchange(may_get_movable_, false)) return movable_.has_value();
    auto buffer =
        rdma::Buffer::create(domain_, memory::kHugePage, rdma::Access::kLocal, memory::kHugePage);
    if (buffer) movable_ = std::move(*buffer);
    return movable_.has_value();
  }

  Result<> place_copies(rdma::Reader& reader) {
    VERBENA_TRY(reader.finish());
    for (const Staged& it : staged_) VERBENA_TRY(postcopy_stats_.place(it.spot, it.bytes, kInTurn));
    staged_.clear();
    used_ = 0;
    return {};
  }

  const rdma::ProtectionDomain& domain_;
  PostcopyStats& postcopy_stats_;
  const rdma::Buffer copied_;
  // A device that pins would go on writing to a page that had been moved away.
  bool may_get_movable_ = !domain_.device().pins;
  std::optional<rdma::Buffer> movable_;
  std::vector<Staged> staged_;
  std::size_t used_ = 0;
};

// Encrypted pages are opened side by side into a huge page, which is moved in if they fill it.
class GatheringLane final : public Lane {
 public:
  GatheringLane(PostcopyStats& postcopy_stats, Decryptor decryptor, rdma::Pages plain)
      : postcopy_stats_(postcopy_stats),
        decryptor_(std::move(decryptor)),
        plain_(std::move(plain)) {}

  Result<> land(const Offer& offer, rdma::Reader& reader) override {
    for (const Extent& extent : offer.extents) {
      if (extent.kind != Extent::Kind::kZero) continue;
      VERBENA_TRY(postcopy_stats_.place_zeros({extent.region, extent.pages}, kInTurn));
    }
    VERBENA_TRY(decryptor_.fetch(offer, reader, std::bind_front(&GatheringLane::gather, this)));
    return place_gathered();
  }

 private:
  Result<> gather(const Extent& extent, std::span<std::byte> sealed) {
    if (extent.region != gathered_.area || extent.pages.first != gathered_.pages.end() ||
        gathered_bytes() + sealed.size() > memory::kHugePage) {
      VERBENA_TRY(place_gathered());
      gathered_ = {extent.region, {extent.pages.first, 0}};
    }
    VERBENA_TRY(
        decryptor_.open(extent, sealed, plain_.bytes().subspan(gathered_bytes(), sealed.size())));
    gathered_.pages.count += extent.pages.count;
    return {};
  }

  Result<> place_gathered() {
    const std::size_t page = memory::page_size();
    const Placer::Spot all = std::exchange(gathered_, {});
    for (PageRun rest = all.pages; !rest.empty();) {
      const PageRun run = postcopy_stats_.placer().first_missing({all.area, rest});
      if (run.empty()) break;
      const std::uintptr_t address =
          postcopy_stats_.placer().area(all.area).address + run.first * page;
      const bool is_huge =
          run.count * page == memory::kHugePage && address % memory::kHugePage == 0;
      VERBENA_TRY(postcopy_stats_.place(
          {all.area, run},
          plain_.bytes().subspan((run.first - all.pages.first) * page, run.count * page), kInTurn,
          is_huge ? Placer::Handing::kMove : Placer::Handing::kCopy));
      rest = PageRun::between(run.end(), rest.end());
    }
    return {};
  }

  [[nodiscard]] std::size_t gathered_bytes() const {
    return gathered_.pages.count * memory::page_size();
  }

  PostcopyStats& postcopy_stats_;
  Decryptor decryptor_;
  const rdma::Pages plain_;
  Placer::Spot gathered_;
};

}  // namespace

Result<> PostcopyReceiver::start(std::chrono::milliseconds timeout) {
  const rdma::ProtectionDomain& domain = *connections_.domain();
  return lanes_.start(timeout, [&]() -> Result<std::unique_ptr<Lane>> {
    if (const std::optional<Key>& key = connections_.page_key()) {
      Decryptor decryptor = VERBENA_TRY(Decryptor::create(domain, *key, regions_));
      rdma::Pages plain = VERBENA_TRY(rdma::Pages::create(memory::kHugePage, memory::kHugePage));
      return std::make_unique<GatheringLane>(postcopy_stats_, std::move(decryptor),
                                             std::move(plain));
    }
    return std::make_unique<PlacingLane>(
        domain, postcopy_stats_,
        VERBENA_TRY(rdma::Buffer::create(domain, Lane::kStagingSize, rdma::Access::kLocal)));
  });
}

Result<> PostcopyReceiver::take(const Offer& offer) {
  if (in_flight_.size() == kMaxOffersInFlight || in_flight_.contains(offer.number)) {
    return violation("an offer out of turn");
  }
  for (const Extent& extent : offer.extents) {
    VERBENA_TRY(check_offered(regions_, extent, connections_.page_key().has_value()));
  }
  in_flight_[offer.number] = tally_of(offer, regions_).payload;
  lanes_.submit(offer);
  return {};
}

Result<> PostcopyReceiver::acknowledge_landed() {
  for (const auto number : VERBENA_TRY(lanes_.acknowledge_landed())) in_flight_.erase(number);
  return {};
}

std::uint64_t PostcopyReceiver::payload_in_flight() const {
  std::uint64_t sum = 0;
  for (const auto& [number, payload] : in_flight_) sum += payload;
  return sum;
}

}  // namespace verbena::migration
