#include "migration/transfer/offer_builder.hpp"

#include <algorithm>

#include "base/try.hpp"

namespace verbena::migration {
namespace {

using memory::PageRun;

// Ends an offer in a long stretch of zeros, so that a cancel is seen and progress shown.
constexpr std::uint64_t kMostExamined = 64 << 20;

// Under a bandwidth limit, offers are small enough to leave this often.
constexpr std::uint64_t kOffersPerSecond = 100;

}  // namespace

OfferBuilder::OfferBuilder(const session::ConnectionGroup& connections, memory::Tracker& tracker,
                           std::span<const memory::Region> regions)
    : domain_(*connections.domain()),
      codec_(PageCodec::create(connections.data_key())),
      tracker_(tracker),
      regions_(regions) {}

// An offer carries at least one page all the same.
void OfferBuilder::set_max_bandwidth(std::uint64_t bytes_per_second) {
  largest_payload_ = bytes_per_second == 0 ? kStretch
                                           : std::clamp<std::uint64_t>(
                                                 bytes_per_second / kOffersPerSecond, 1, kStretch);
}

Expected<> OfferBuilder::prepare(bool pin_all) {
  // First, while the locked-memory limit has room. A whole huge page in one offer can stay huge.
  staging_ = VERBENA_TRY(
      Staging::create(domain_, codec_->is_plain() ? Staging::kSmallSlot : memory::kHugePage));
  if (!codec_->is_plain()) return {};
  registrations_.emplace(domain_, rdma::Access::kRemoteRead);
  pin_all_ = pin_all;
  if (!pin_all) return {};
  for (const memory::Region& region : regions_) {
    // Some kernels cannot pin write-protected pages at all; those are staged.
    const Expected<> pinned = registrations_->register_all(region.memory);
    if (!pinned && pinned.error().code != ErrorCode::kUnsupported) return pinned;
  }
  return {};
}

bool OfferBuilder::is_full() const {
  return extents_left() == 0 || payload_ >= largest_payload_ || examined_ >= kMostExamined ||
         (!draft_.slot.empty() && draft_.slot.size() - slot_used_ < memory::page_size());
}

Expected<> OfferBuilder::add(std::uint32_t region, PageRun& dirty) {
  const memory::PageSet& data = tracker_.data(region);
  while (!dirty.empty() && !is_full()) {
    const std::uint64_t room = (largest_payload_ - payload_ - 1) / memory::page_size() + 1;
    const PageRun filled = data.first_run(dirty.within({dirty.first, room}));
    std::uint64_t taken = 0;
    if (!filled.empty() && filled.first == dirty.first) {
      taken = VERBENA_TRY(add_data(region, filled));
    } else {
      taken = add_holes(region, data.first_gap(dirty));
    }
    dirty = PageRun::between(dirty.first + taken, dirty.end());
  }
  return {};
}

std::uint64_t OfferBuilder::add_holes(std::uint32_t region, PageRun pages) {
  tracker_.at_risk(region).for_each_run(
      pages, [&](PageRun run) { tracker_.checksums().note_zeros(region, run); });
  append({.kind = Extent::Kind::kZero, .region = region, .pages = pages});
  return pages.count;
}

Expected<std::uint64_t> OfferBuilder::add_data(std::uint32_t region, PageRun pages) {
  // Only of a copy can it be known what the destination has read.
  if (const PageRun at_risk = is_trusting_ ? PageRun() : tracker_.at_risk(region).first_run(pages);
      !at_risk.empty()) {
    if (at_risk.first == pages.first) return add_staged(region, at_risk, true);
    pages = PageRun::between(pages.first, at_risk.first);
  }
  if (const std::uint64_t taken = add_in_place(region, pages)) return taken;
  return add_staged(region, pages, false);
}

std::uint64_t OfferBuilder::add_in_place(std::uint32_t index, PageRun pages) {
  const memory::Region& region = regions_[index];
  // An adapter goes on reading the old page after a discard, and not every tracker sees discards.
  if (!registrations_ || region.is_file() || (pins_ && round_ != 0)) return 0;

  const PageRun chunk = chunk_around(index, pages.first);
  pages = pages.within(chunk);
  const std::span<std::byte> bytes = region.bytes_of(pages);
  if (pins_ && !pin_all_ && !tracker_.data(index).contains(chunk))
    return 0;  // It would fill holes.
  const rdma::RegistrationCache::Lease lease =
      registrations_->lease(region.bytes_of(chunk), bytes.size());
  if (!lease) return 0;
  if (draft_.leases.empty() || draft_.leases.back() != lease) draft_.leases.push_back(lease);
  return add_runs(index, zeros_.scan(region, pages, extents_left()),
                  {reinterpret_cast<std::uintptr_t>(bytes.data()), lease->rkey});
}

PageRun OfferBuilder::chunk_around(std::uint32_t index, std::uint64_t page) const {
  const memory::Region& region = regions_[index];
  const std::span<std::byte> bytes =
      registrations_->around(region.memory, region.grid.bytes_of({page, 1}).offset);
  return region.grid.pages_touching(
      {static_cast<std::uint64_t>(bytes.data() - region.memory.data()), bytes.size()});
}

std::optional<Extent> OfferBuilder::rkey_for(std::uint32_t region, PageRun chunk) {
  const std::span<std::byte> bytes = regions_[region].bytes_of(chunk);
  const ibv_mr* registration = registrations_->keep(bytes);
  if (registration == nullptr) return std::nullopt;
  return Extent{Extent::Kind::kData, region, chunk, reinterpret_cast<std::uintptr_t>(bytes.data()),
                registration->rkey};
}

Expected<std::uint64_t> OfferBuilder::add_staged(std::uint32_t index, PageRun pages,
                                                 bool is_at_risk) {
  if (draft_.slot.empty()) draft_.slot = staging_->take_slot();
  const memory::Region& region = regions_[index];
  pages = pages.within({pages.first, (draft_.slot.size() - slot_used_) / memory::page_size()});
  const memory::ByteRange range = region.grid.bytes_of(pages);
  const std::span<std::byte> space = draft_.slot.subspan(slot_used_, range.size);
  const rdma::RemoteAddress source{reinterpret_cast<std::uintptr_t>(space.data()),
                                   staging_->rkey()};
  std::uint64_t taken = 0;
  if (!codec_->is_plain() && !region.is_file() &&
      !is_at_risk) {  // The encoders share the work of reading it.
    taken = add_runs(index, zeros_.scan(region, pages, extents_left()), source);
  }
  if (taken == 0) {
    const std::span<std::byte> copy = codec_->is_plain() ? space : staging_->shadow_of(space);
    VERBENA_TRY(is_at_risk ? tracker_.checksums().read(index, pages, copy)
                           : tracker_.reader().read(region, range.offset, copy));
    taken =
        add_runs(index, zeros_.scan_copy(region.grid, pages, copy, extents_left()), source, copy);
  }
  slot_used_ += region.grid.bytes_of({pages.first, taken}).size;
  return taken;
}

std::uint64_t OfferBuilder::add_runs(std::uint32_t index,
                                     std::span<const memory::ZeroScanner::Run> runs,
                                     rdma::RemoteAddress source, std::span<const std::byte> copy) {
  const memory::PageGrid& grid = regions_[index].grid;
  const std::uint64_t most_pages = codec_->most_pages(grid.page_size);
  std::uint64_t taken = 0;
  for (const auto& [pages, is_zero] : runs) {
    for (PageRun rest = pages; !rest.empty();) {
      if (extents_left() == 0) return taken;
      const PageRun part = is_zero ? rest : rest.within({rest.first, most_pages});
      const std::uint64_t size = grid.bytes_of(part).size;
      if (is_zero) {
        append({Extent::Kind::kZero, index, part});
      } else {
        append({Extent::Kind::kData, index, part, source.address, source.rkey},
               copy.first(copy.empty() ? 0 : size));
        payload_ += size;
      }
      taken += part.count;
      examined_ += size;
      source.address += size;
      if (!copy.empty()) copy = copy.subspan(size);
      rest = PageRun::between(part.end(), rest.end());
    }
  }
  return taken;
}

void OfferBuilder::append(Extent extent, std::span<const std::byte> copy) {
  if (!codec_->is_plain() && extent.kind == Extent::Kind::kData) {
    draft_.plain.push_back(copy);
  } else if (!is_empty()) {
    Extent& last = draft_.offer.extents.back();
    const bool follows_on =
        last.kind == extent.kind && last.region == extent.region && last.rkey == extent.rkey &&
        last.pages.end() == extent.pages.first &&
        (extent.kind == Extent::Kind::kZero ||
         last.address + regions_[last.region].grid.bytes_of(last.pages).size == extent.address);
    if (follows_on) {
      last.pages.count += extent.pages.count;
      return;
    }
  }
  draft_.offer.extents.push_back(extent);
}

OfferBuilder::Draft OfferBuilder::take() {
  payload_ = examined_ = slot_used_ = 0;
  draft_.round = round_;
  return std::exchange(draft_, {.offer = {.number = draft_.offer.number + 1}});
}

void OfferBuilder::release(const Draft& acknowledged) {
  if (!acknowledged.slot.empty()) staging_->give_back(acknowledged.slot);
}

}  // namespace verbena::migration
