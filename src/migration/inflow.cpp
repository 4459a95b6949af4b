#include "migration/inflow.hpp"

#include <sys/mman.h>

#include "base/try.hpp"
#include "memory/holes.hpp"

namespace verbena::migration {
namespace {

using memory::PageRun;

// Filling fresh memory is several times as fast in huge pages. The kernel may decline.
void prefer_huge_pages(std::span<std::byte> memory) {
  constexpr std::size_t kSmallestHugePage = 2 << 20;
  if (memory.size() < kSmallestHugePage) return;
  const std::size_t page = memory::page_size();
  memory = memory.subspan(-reinterpret_cast<std::uintptr_t>(memory.data()) % page);
  madvise(memory.data(), memory.size() / page * page, MADV_HUGEPAGE);
}

}  // namespace

Inflow::Inflow(Session& session, const rdma::Waiter& waiter, Meter& meter,
               std::vector<memory::Region> regions, std::span<const DestinationRegion> places)
    : session_(session),
      meter_(meter),
      regions_(std::move(regions)),
      lanes_(*session.domain(), regions_, waiter) {
  const memory::HoleFinder holes;
  for (std::size_t i = 0; i < regions_.size(); ++i) {
    const PageRun all = regions_[i].grid.all();
    Pages& pages =
        pages_.emplace_back(Pages{memory::PageSet(all.count), memory::PageSet(all.count)});
    if (!places[i].zeroed) {
      holes.find_data(regions_[i], all, [&](PageRun run) { pages.maybe_data.add(run); });
    }
    prefer_huge_pages(regions_[i].memory);
  }
}

Result<> Inflow::start(bool pin_all, std::chrono::milliseconds timeout) {
  for (const auto& connection : session_.lanes()) VERBENA_TRY(lanes_.start(*connection, timeout));
  return pin_all ? lanes_.register_all() : Result<>();
}

Result<> Inflow::take(const Round& round) {
  if (!is_idle()) return violation("a new round before the last had landed");
  has_round_ = true;
  meter_.begin_round(round);
  return {};
}

Result<> Inflow::take(const Offer& offer) {
  if (!has_round_ || offer.number != next_offer_++ || in_flight_.size() == kMaxOffersInFlight) {
    return violation("an offer out of turn");
  }
  Offer work{.number = offer.number};
  for (const Extent& extent : offer.extents) {
    if (extent.region >= regions_.size() ||
        extent.pages.end() > regions_[extent.region].grid.all().end()) {
      return violation("an offer of pages outside the regions");
    }
    Pages& pages = pages_[extent.region];
    pages.offered.add(extent.pages);
    if (extent.kind == Extent::Kind::kData) {
      pages.maybe_data.add(extent.pages);
      work.extents.push_back(extent);
      continue;
    }
    pages.maybe_data.for_each_run(extent.pages, [&](PageRun stale) {
      pages.maybe_data.remove(stale);
      work.extents.push_back(
          {.kind = Extent::Kind::kZero, .region = extent.region, .pages = stale});
    });
  }
  in_flight_[offer.number] = Tally::of(offer, regions_);
  lanes_.submit(std::move(work));
  return {};
}

Result<> Inflow::acknowledge_landed() {
  Result<std::vector<std::uint64_t>> landed = lanes_.take_landed();
  if (!landed && landed.error().code == ErrorCode::kPeerFailed) {
    return session_.lost(landed.error().message);
  }
  const Ack ack{VERBENA_TRY(std::move(landed))};
  if (ack.offers.empty()) return {};
  session_.send(ack);
  for (const std::uint64_t number : ack.offers) meter_.landed(in_flight_.extract(number).mapped());
  return {};
}

bool Inflow::is_whole() const {
  for (std::size_t i = 0; i < regions_.size(); ++i) {
    if (!pages_[i].offered.contains(regions_[i].grid.all())) return false;
  }
  return true;
}

}  // namespace verbena::migration
