#include "migration/offer_maker.hpp"

#include <algorithm>

#include "base/try.hpp"
#include "memory/zero.hpp"
#include "migration/tallies.hpp"

namespace verbena::migration {
namespace {

using memory::PageRun;

constexpr std::size_t kSlotSize = 512 << 10;
constexpr std::size_t kSlots = 8;
// Ends an offer in a long stretch of zeros, so that a cancel is seen and progress shown.
constexpr std::uint64_t kMostExamined = 64 << 20;
// Looking at the first bytes of each page is all cache misses, so they are overlapped.
constexpr std::uint64_t kPrefetchPages = 8;

// Under a bandwidth limit, offers are small enough to leave this often.
constexpr std::uint64_t kOffersPerSecond = 100;

static_assert(kSlotSize >= kMaxPageSize);

// An offer carries at least one page all the same.
std::uint64_t largest_payload(std::uint64_t max_bandwidth) {
  if (max_bandwidth == 0) return kStretch;
  return std::clamp<std::uint64_t>(max_bandwidth / kOffersPerSecond, 1, kStretch);
}

}  // namespace

OfferMaker::OfferMaker(const rdma::Domain& domain, std::span<const memory::Region> regions,
                       std::uint64_t max_bandwidth)
    : domain_(domain), regions_(regions), largest_payload_(largest_payload(max_bandwidth)) {
  for (const memory::Region& region : regions) {
    chunks_.emplace_back(domain, region.memory, rdma::Access::kRemoteRead);
  }
}

Result<> OfferMaker::prepare(bool pin_all) {
  // Later, the locked-memory limit may have no room left for it.
  if (domain_.device().pins) VERBENA_TRY(create_staging());
  pin_all_ = pin_all;
  if (!pin_all) return {};
  for (std::size_t region = 0; region < regions_.size(); ++region) {
    // Some kernels cannot pin write-protected pages at all; those are staged.
    const Result<> pinned = chunks_[region].register_all();
    if (!pinned && pinned.error().code != ErrorCode::kUnsupported) return pinned;
  }
  return {};
}

Result<> OfferMaker::create_staging() {
  staging_ =
      VERBENA_TRY(rdma::Buffer::create(domain_, kSlots * kSlotSize, rdma::Access::kRemoteRead));
  for (std::size_t slot = 0; slot < kSlots; ++slot) {
    free_slots_.push_back(staging_->bytes().subspan(slot * kSlotSize, kSlotSize));
  }
  return {};
}

bool OfferMaker::has_room() const {
  return in_flight_.size() < kMaxOffersInFlight && (!staging_ || !free_slots_.empty());
}

bool OfferMaker::is_full() const {
  return offer_.extents.size() == kMaxExtents || payload_ >= largest_payload_ ||
         examined_ >= kMostExamined || kSlotSize - slot_used_ < memory::page_size();
}

Result<> OfferMaker::add(std::uint32_t region, PageRun& dirty, const memory::PageSet& data) {
  while (!dirty.empty() && !is_full()) {
    const std::uint64_t room = (largest_payload_ - payload_ - 1) / memory::page_size() + 1;
    const PageRun filled = data.first_run(dirty.within({dirty.first, room}));
    std::uint64_t taken = 0;
    if (!filled.empty() && filled.first == dirty.first) {
      taken = VERBENA_TRY(add_data(region, filled, data));
    } else {
      taken = data.first_gap(dirty).count;
      append({.kind = Extent::Kind::kZero, .region = region, .pages = {dirty.first, taken}});
    }
    dirty = PageRun::between(dirty.first + taken, dirty.end());
  }
  return {};
}

Result<std::uint64_t> OfferMaker::add_data(std::uint32_t index, PageRun pages,
                                           const memory::PageSet& data) {
  const memory::Region& region = regions_[index];
  const bool pins = domain_.device().pins;
  // An adapter goes on reading the old page after a discard, and not every tracker sees discards.
  if (region.is_file() || (pins && !is_first_round_)) return add_staged(index, pages);

  const std::byte* start = region.bytes_of(pages).data();
  const PageRun chunk = chunk_around(index, pages.first);
  pages = pages.within(chunk);
  const bool would_fill_holes = pins && !pin_all_ && !data.contains(chunk);
  const ibv_mr* registration = would_fill_holes ? nullptr : chunks_[index].registration_at(start);
  if (registration == nullptr) return add_staged(index, pages);
  return add_readable(index, pages, region.bytes_of(pages), registration->rkey);
}

PageRun OfferMaker::chunk_around(std::uint32_t index, std::uint64_t page) const {
  const memory::Region& region = regions_[index];
  const std::span<std::byte> bytes = chunks_[index].around(region.bytes_of({page, 1}).data());
  return region.grid.pages_touching(
      {static_cast<std::uint64_t>(bytes.data() - region.memory.data()), bytes.size()});
}

std::optional<Extent> OfferMaker::key_for(std::uint32_t region, PageRun chunk) {
  const std::byte* start = regions_[region].bytes_of(chunk).data();
  const ibv_mr* registration = chunks_[region].registration_at(start);
  if (registration == nullptr) return std::nullopt;
  return Extent{Extent::Kind::kData, region, chunk, reinterpret_cast<std::uintptr_t>(start),
                registration->rkey};
}

Result<std::uint64_t> OfferMaker::add_staged(std::uint32_t index, PageRun pages) {
  if (!staging_) VERBENA_TRY(create_staging());
  if (slot_.empty()) {
    slot_ = free_slots_.back();
    free_slots_.pop_back();
  }
  const memory::Region& region = regions_[index];
  pages = pages.within({pages.first, (kSlotSize - slot_used_) / memory::page_size()});
  const memory::ByteRange range = region.grid.bytes_of(pages);
  const std::span<std::byte> copy = slot_.subspan(slot_used_, range.size);
  VERBENA_TRY(region.read(range.offset, copy));
  slot_used_ += range.size;
  return add_readable(index, pages, copy, staging_->remote_key());
}

std::uint64_t OfferMaker::add_readable(std::uint32_t index, PageRun pages,
                                       std::span<const std::byte> bytes, std::uint32_t key) {
  const memory::PageGrid& grid = regions_[index].grid;
  const std::size_t ahead = kPrefetchPages * grid.page_size;
  std::uint64_t page = pages.first;
  for (; page < pages.end() && offer_.extents.size() < kMaxExtents; ++page) {
    if (ahead < bytes.size()) __builtin_prefetch(&bytes[ahead]);
    const std::span<const std::byte> content = bytes.first(grid.bytes_of({page, 1}).size);
    Extent extent{.kind = Extent::Kind::kZero, .region = index, .pages = {page, 1}};
    if (!memory::is_zero(content)) {
      extent.kind = Extent::Kind::kData;
      extent.address = reinterpret_cast<std::uintptr_t>(content.data());
      extent.key = key;
      payload_ += content.size();
    }
    append(extent);
    examined_ += content.size();
    bytes = bytes.subspan(content.size());
  }
  return page - pages.first;
}

void OfferMaker::append(const Extent& extent) {
  if (!offer_.extents.empty()) {
    Extent& last = offer_.extents.back();
    const bool follows = last.kind == extent.kind && last.region == extent.region &&
                         last.key == extent.key && last.pages.end() == extent.pages.first;
    if (follows &&
        (last.kind == Extent::Kind::kZero ||
         last.address + regions_[last.region].grid.bytes_of(last.pages).size == extent.address)) {
      last.pages.count += extent.pages.count;
      return;
    }
  }
  offer_.extents.push_back(extent);
}

Offer OfferMaker::take() {
  in_flight_[offer_.number] = {offer_, std::exchange(slot_, {})};
  payload_ = examined_ = slot_used_ = 0;
  return std::exchange(offer_, {.number = offer_.number + 1});
}

Result<Tally> OfferMaker::acknowledge(std::uint64_t number) {
  const auto entry = in_flight_.extract(number);
  if (entry.empty()) return violation("an acknowledgement of no offer");
  if (!entry.mapped().slot.empty()) free_slots_.push_back(entry.mapped().slot);
  return tally_of(entry.mapped().offer, regions_);
}

std::uint64_t OfferMaker::take_back(memory::Tracker& tracker) const {
  const auto make_dirty = [&tracker](const Offer& offer) {
    for (const Extent& extent : offer.extents) tracker.dirty(extent.region).add(extent.pages);
  };
  make_dirty(offer_);
  std::uint64_t payload = 0;
  for (const auto& [number, sent] : in_flight_) {
    make_dirty(sent.offer);
    payload += tally_of(sent.offer, regions_).payload;
  }
  return payload;
}

}  // namespace verbena::migration
