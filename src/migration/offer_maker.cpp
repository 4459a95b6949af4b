#include "migration/offer_maker.hpp"

#include <algorithm>

#include "base/try.hpp"
#include "memory/zero.hpp"
#include "migration/tallies.hpp"

namespace verbena::migration {
namespace {

using memory::PageRun;

// Ends an offer in a long stretch of zeros, so that a cancel is seen and progress shown.
constexpr std::uint64_t kMostExamined = 64 << 20;

// Under a bandwidth limit, offers are small enough to leave this often.
constexpr std::uint64_t kOffersPerSecond = 100;

// An offer carries at least one page all the same.
std::uint64_t largest_payload(std::uint64_t max_bandwidth) {
  if (max_bandwidth == 0) return kStretch;
  return std::clamp<std::uint64_t>(max_bandwidth / kOffersPerSecond, 1, kStretch);
}

}  // namespace

OfferMaker::OfferMaker(Session& session, std::span<const memory::Region> regions,
                       std::uint64_t max_bandwidth)
    : session_(session),
      pins_(session.domain()->device().pins),
      regions_(regions),
      largest_payload_(largest_payload(max_bandwidth)) {}

Result<> OfferMaker::prepare(bool pin_all) {
  const rdma::Domain& domain = *session_.domain();
  const std::optional<Key>& key = session_.page_key();
  // First, while the locked-memory limit has room. A whole huge page in one offer can stay huge.
  staging_ = VERBENA_TRY(Staging::create(domain, key ? memory::kHugePage : Staging::kSmallSlot));
  if (key) {
    sealers_.emplace(*key, session_.waiter());
    return {};
  }
  chunks_.emplace(domain, rdma::Access::kRemoteRead);
  pin_all_ = pin_all;
  if (!pin_all) return {};
  for (const memory::Region& region : regions_) {
    // Some kernels cannot pin write-protected pages at all; those are staged.
    const Result<> pinned = chunks_->register_all(region.memory);
    if (!pinned && pinned.error().code != ErrorCode::kUnsupported) return pinned;
  }
  return {};
}

bool OfferMaker::has_room() const {
  return in_flight_.size() < kMaxOffersInFlight && staging_->has_slot();
}

bool OfferMaker::is_full() const {
  return draft_.offer.extents.size() == kMaxExtents || payload_ >= largest_payload_ ||
         examined_ >= kMostExamined ||
         (!draft_.slot.empty() && draft_.slot.size() - slot_used_ < memory::page_size());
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
  // An adapter goes on reading the old page after a discard, and not every tracker sees discards.
  if (!chunks_ || region.is_file() || (pins_ && round_ != 0)) return add_staged(index, pages);

  const PageRun chunk = chunk_around(index, pages.first);
  pages = pages.within(chunk);
  const std::span<std::byte> bytes = region.bytes_of(pages);
  const bool would_fill_holes = pins_ && !pin_all_ && !data.contains(chunk);
  const rdma::Chunks::Lease lease =
      would_fill_holes ? nullptr : chunks_->lease(region.bytes_of(chunk), bytes.size());
  if (!lease) return add_staged(index, pages);
  if (draft_.leases.empty() || draft_.leases.back() != lease) draft_.leases.push_back(lease);
  return add_readable(index, pages, bytes,
                      {reinterpret_cast<std::uintptr_t>(bytes.data()), lease->rkey});
}

PageRun OfferMaker::chunk_around(std::uint32_t index, std::uint64_t page) const {
  const memory::Region& region = regions_[index];
  const std::span<std::byte> bytes =
      chunks_->around(region.memory, region.grid.bytes_of({page, 1}).offset);
  return region.grid.pages_touching(
      {static_cast<std::uint64_t>(bytes.data() - region.memory.data()), bytes.size()});
}

std::optional<Extent> OfferMaker::key_for(std::uint32_t region, PageRun chunk) {
  const std::span<std::byte> bytes = regions_[region].bytes_of(chunk);
  const ibv_mr* registration = chunks_->keep(bytes);
  if (registration == nullptr) return std::nullopt;
  return Extent{Extent::Kind::kData, region, chunk, reinterpret_cast<std::uintptr_t>(bytes.data()),
                registration->rkey};
}

Result<std::uint64_t> OfferMaker::add_staged(std::uint32_t index, PageRun pages) {
  if (draft_.slot.empty()) draft_.slot = staging_->take_slot();
  const memory::Region& region = regions_[index];
  pages = pages.within({pages.first, (draft_.slot.size() - slot_used_) / memory::page_size()});
  const memory::ByteRange range = region.grid.bytes_of(pages);
  const std::span<std::byte> space = draft_.slot.subspan(slot_used_, range.size);
  slot_used_ += range.size;
  const rdma::RemoteAddress source{reinterpret_cast<std::uintptr_t>(space.data()),
                                   staging_->remote_key()};
  if (sealers_ && !region.is_file()) {
    return add_readable(index, pages, region.bytes_of(pages), source);
  }
  const std::span<std::byte> copy = sealers_ ? staging_->shadow_of(space) : space;
  VERBENA_TRY(region.read(range.offset, copy));
  return add_readable(index, pages, copy, source);
}

std::uint64_t OfferMaker::add_readable(std::uint32_t index, PageRun pages,
                                       std::span<const std::byte> bytes,
                                       rdma::RemoteAddress source) {
  const memory::PageGrid& grid = regions_[index].grid;
  const std::size_t longest_run = sealers_ ? kMaxSealed : bytes.size();
  std::uint64_t page = pages.first;
  while (page < pages.end() && draft_.offer.extents.size() < kMaxExtents) {
    const bool is_whole = grid.bytes_of({page, 1}).size == grid.page_size;
    const auto ahead = bytes.first(is_whole ? std::min(bytes.size(), longest_run) : 0);
    const std::size_t filled = memory::count_plainly_filled(ahead, grid.page_size);
    const PageRun run{page, std::max<std::uint64_t>(filled, 1)};
    const std::span<const std::byte> content = bytes.first(grid.bytes_of(run).size);
    if (filled == 0 && memory::is_zero(content)) {
      append({Extent::Kind::kZero, index, run});
    } else {
      append({Extent::Kind::kData, index, run, source.address, source.key}, content);
      payload_ += content.size();
    }
    page = run.end();
    examined_ += content.size();
    source.address += content.size();
    bytes = bytes.subspan(content.size());
  }
  return page - pages.first;
}

void OfferMaker::append(Extent extent, std::span<const std::byte> bytes) {
  const bool is_sealed = sealers_ && extent.kind == Extent::Kind::kData;
  if (!is_empty()) {
    Extent& last = draft_.offer.extents.back();
    bool joins = last.kind == extent.kind && last.region == extent.region &&
                 last.key == extent.key && last.pages.end() == extent.pages.first;
    if (joins && extent.kind == Extent::Kind::kData) {
      const std::uint64_t size = regions_[last.region].grid.bytes_of(last.pages).size;
      joins = last.address + size == extent.address &&
              (!is_sealed || size + bytes.size() <= kMaxSealed);
    }
    if (joins) {
      last.pages.count += extent.pages.count;
      if (is_sealed) plain_.back() = {plain_.back().data(), plain_.back().size() + bytes.size()};
      return;
    }
  }
  if (is_sealed) {
    extent.seal = Seal{session_.take_nonce(), round_};
    plain_.push_back(bytes);
  }
  draft_.offer.extents.push_back(extent);
}

Sealers::Job OfferMaker::end_offer() {
  const std::uint64_t number = draft_.offer.number;
  payload_ = examined_ = slot_used_ = 0;
  in_flight_[number] = std::exchange(draft_, {.offer = {.number = number + 1}});
  return {in_flight_[number].offer, std::exchange(plain_, {})};
}

void OfferMaker::queue() {
  queued_.push_back(draft_.offer.number);
  Sealers::Job job = end_offer();
  if (sealers_) sealers_->submit(std::move(job));
}

Result<std::optional<Offer>> OfferMaker::take_ready() {
  if (queued_.empty()) return std::nullopt;
  std::optional<Offer> offer =
      sealers_ ? VERBENA_TRY(sealers_->take_sealed()) : in_flight_[queued_.front()].offer;
  if (offer) queued_.pop_front();
  return offer;
}

Result<Offer> OfferMaker::take_now() {
  Sealers::Job job = end_offer();
  return sealers_ ? sealers_->seal_now(std::move(job)) : std::move(job.offer);
}

Result<Tally> OfferMaker::acknowledge(std::uint64_t number) {
  if (!in_flight_.contains(number) || std::ranges::count(queued_, number) != 0) {
    return violation("an acknowledgement of no offer");
  }
  const auto entry = in_flight_.extract(number);
  if (!entry.mapped().slot.empty()) staging_->give_back(entry.mapped().slot);
  return tally_of(entry.mapped().offer, regions_);
}

std::uint64_t OfferMaker::take_back(memory::Tracker& tracker) const {
  const auto make_dirty = [&tracker](const Offer& offer) {
    for (const Extent& extent : offer.extents) tracker.dirty(extent.region).add(extent.pages);
  };
  make_dirty(draft_.offer);
  std::uint64_t payload = 0;
  for (const auto& [number, sent] : in_flight_) {
    make_dirty(sent.offer);
    payload += tally_of(sent.offer, regions_).payload;
  }
  return payload;
}

}  // namespace verbena::migration
