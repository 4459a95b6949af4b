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
                           std::span<const memory::Region> regions,
                           std::function<Form()> choose_form)
    : domain_(*connections.domain()),
      codec_(PageCodec::create(connections.data_key())),
      compressing_codec_(PageCodec::create(connections.data_key(), true)),
      choose_form_(std::move(choose_form)),
      tracker_(tracker),
      regions_(regions) {}

// An offer carries at least one page all the same.
void OfferBuilder::set_max_bandwidth(std::uint64_t bytes_per_second) {
  largest_payload_ = bytes_per_second == 0 ? kStretch
                                           : std::clamp<std::uint64_t>(
                                                 bytes_per_second / kOffersPerSecond, 1, kStretch);
}

Expected<> OfferBuilder::prepare(bool pin_all, bool has_large_slots) {
  // First, while the locked-memory limit has room. A whole huge page in one offer can stay huge.
  staging_ = VERBENA_TRY(
      Staging::create(domain_, has_large_slots ? memory::kHugePage : Staging::kSmallSlot));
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
  return extents_left() == 0 || draft_.payload >= largest_payload_ || examined_ >= kMostExamined ||
         (draft_.slot && slot_capacity() - draft_.slot_used < memory::page_size());
}

// Less than a large slot stays in the cache between two plain copies.
std::size_t OfferBuilder::slot_capacity() const {
  static_assert(Staging::kSmallSlot <= kMaxPush);
  const bool is_small =
      draft_.form.way == Offer::Way::kPushed || !(encodes() || draft_.form.is_far);
  return is_small ? Staging::kSmallSlot : draft_.slot->bytes.size();
}

std::size_t OfferBuilder::room_in_slot() {
  if (!draft_.slot) draft_.slot = staging_->take_slot();
  return slot_capacity() - draft_.slot_used;
}

std::uint64_t OfferBuilder::most_pages() const {
  return (draft_.form.compresses ? compressing_codec_ : codec_)->most_pages(memory::page_size());
}

void OfferBuilder::begin(const Form& form) {
  draft_.form = form;
  has_form_ = true;
}

Expected<> OfferBuilder::add(std::uint32_t region, PageRun& dirty) {
  if (!has_form_) begin(choose_form_());
  const memory::PageSet& data = tracker_.data(region);
  while (!dirty.empty() && !is_full()) {
    const std::uint64_t room = (largest_payload_ - draft_.payload - 1) / memory::page_size() + 1;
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
  if (stages_all() || region.is_file() || (pins_ && round_ != 0)) return 0;
  if (draft_.form.is_far && pages.count * memory::page_size() < kShortExtent) return 0;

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
  const memory::Region& region = regions_[index];
  pages = pages.within({pages.first, room_in_slot() / memory::page_size()});
  const memory::ByteRange range = region.grid.bytes_of(pages);
  const std::span<std::byte> space = draft_.slot->bytes.subspan(draft_.slot_used, range.size);
  const rdma::RemoteAddress source{reinterpret_cast<std::uintptr_t>(space.data()),
                                   draft_.slot->rkey};
  std::uint64_t taken = 0;
  if (encodes() && !region.is_file() &&
      !is_at_risk) {  // The encoders share the work of reading it.
    taken = add_runs(index, zeros_.scan(region, pages, extents_left()), source);
  }
  if (taken == 0) {
    const std::span<std::byte> copy =
        encodes() ? draft_.slot->shadow.subspan(draft_.slot_used, range.size) : space;
    VERBENA_TRY(is_at_risk ? tracker_.checksums().read(index, pages, copy)
                           : tracker_.reader().read(region, range.offset, copy));
    taken =
        add_runs(index, zeros_.scan_copy(region.grid, pages, copy, extents_left()), source, copy);
  }
  draft_.slot_used += region.grid.bytes_of({pages.first, taken}).size;
  return taken;
}

std::uint64_t OfferBuilder::add_runs(std::uint32_t index,
                                     std::span<const memory::ZeroScanner::Run> runs,
                                     rdma::RemoteAddress source, std::span<const std::byte> copy) {
  const memory::PageGrid& grid = regions_[index].grid;
  std::uint64_t taken = 0;
  for (const auto& [pages, is_zero] : runs) {
    for (PageRun rest = pages; !rest.empty();) {
      if (extents_left() == 0) return taken;
      const PageRun part = is_zero ? rest : rest.within({rest.first, most_pages()});
      const std::uint64_t size = grid.bytes_of(part).size;
      if (is_zero) {
        append({Extent::Kind::kZero, index, part});
      } else {
        append({Extent::Kind::kData, index, part, source.address, source.rkey},
               copy.first(copy.empty() ? 0 : size));
        draft_.payload += size;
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
  if (encodes() && extent.kind == Extent::Kind::kData) {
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
  has_form_ = false;
  examined_ = 0;
  draft_.round = round_;
  draft_.is_to_be_encoded = !draft_.plain.empty();
  if (draft_.payload != 0) draft_.offer.way = draft_.form.way;
  return std::exchange(draft_, {.offer = {.number = draft_.offer.number + 1}});
}

void OfferBuilder::release(Draft& finished) {
  if (const auto slot = std::exchange(finished.slot, std::nullopt)) staging_->give_back(*slot);
}

void OfferBuilder::begin_state(std::span<std::byte> state) {
  state_ = state;
  if (pins_ || !codec_->is_plain()) return;
  if (auto registered = domain_.register_memory(state, rdma::Access::kRemoteRead)) {
    state_registration_ = std::move(*registered);
  }
}

void OfferBuilder::add_state() {
  begin(choose_form_());
  const std::size_t page = memory::page_size();
  const bool is_in_place = state_registration_ && !stages_all();
  while (has_state_left() && !is_full()) {
    std::uint64_t pages =
        std::min((largest_payload_ - draft_.payload - 1) / page + 1, most_pages());
    if (!is_in_place) pages = std::min(pages, room_in_slot() / page);
    const std::span<std::byte> bytes =
        state_.subspan(state_done_, std::min(pages * page, state_.size() - state_done_));
    std::byte* const place = is_in_place ? bytes.data() : &draft_.slot->bytes[draft_.slot_used];
    if (encodes()) {
      draft_.plain.emplace_back(bytes);
    } else if (!is_in_place) {
      std::ranges::copy(bytes, place);
    }
    draft_.offer.extents.push_back({Extent::Kind::kData,
                                    static_cast<std::uint32_t>(regions_.size()),
                                    {state_done_ / page, (bytes.size() + page - 1) / page},
                                    reinterpret_cast<std::uintptr_t>(place),
                                    is_in_place ? state_registration_->rkey : draft_.slot->rkey});
    state_done_ += bytes.size();
    draft_.payload += bytes.size();
    if (!is_in_place) draft_.slot_used += bytes.size();
  }
}

}  // namespace verbena::migration
