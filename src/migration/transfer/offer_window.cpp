#include "migration/transfer/offer_window.hpp"

#include <algorithm>
#include <cstring>

#include "base/try.hpp"
#include "migration/transfer/tallies.hpp"

namespace verbena::migration {
namespace {

constexpr std::size_t kKeptForUrgent = 2;

EncoderPool::Job job_for(OfferBuilder::Draft& draft) {
  return {draft.offer, draft.round, std::move(draft.plain), draft.slot->bytes,
          draft.form.compresses};
}

// For an offer that brings its bytes along, which all lie in its slot. It closes the gaps that zero
// pages left there, and each extent's address becomes its place in the bytes.
std::span<std::byte> gather(const OfferBuilder::Draft& draft, Offer& offer,
                            std::span<const memory::Region> regions) {
  const std::span<std::byte> slot = draft.slot->bytes;
  const bool may_have_gaps = !draft.is_to_be_encoded && !is_of_the_state(offer, regions);
  std::size_t used = 0;
  for (Extent& extent : offer.extents) {
    if (extent.kind != Extent::Kind::kData) continue;
    extent.address -= reinterpret_cast<std::uintptr_t>(slot.data());
    extent.rkey = 0;
    if (!may_have_gaps) continue;
    const std::size_t size = regions[extent.region].grid.bytes_of(extent.pages).size;
    if (extent.address != used) std::memmove(&slot[used], &slot[extent.address], size);
    extent.address = std::exchange(used, used + size);
  }
  return slot.first(may_have_gaps ? used : draft.slot_used);
}

}  // namespace

OfferWindow::OfferWindow(session::ConnectionGroup& connections, Stats& stats,
                         memory::Tracker& tracker, std::span<const memory::Region> regions,
                         const SendOptions& options, Terms terms)
    : connections_(connections),
      stats_(stats),
      tracker_(tracker),
      regions_(regions),
      terms_(terms),
      limits_(options, [&waiter = connections.waiter()] { waiter.wake(); }),
      builder_(connections, tracker, regions, [this] { return choose_form(); }) {
  follow_limit();
}

bool OfferWindow::follow_limit() {
  const std::uint64_t limit = limits_.max_bandwidth();
  if (limit == rate_limiter_.rate()) return false;
  due_ = rate_limiter_.set_rate(limit, Clock::now());
  builder_.set_max_bandwidth(limit);
  return true;
}

Expected<> OfferWindow::prepare(bool pin_all) {
  const bool encodes = terms_.compresses || !builder_.codec().is_plain();
  // Large slots would take the locked memory that the regions need.
  VERBENA_TRY(builder_.prepare(pin_all, encodes && !(pin_all && builder_.codec().is_plain())));
  if (encodes) {
    encoders_.emplace(connections_.data_key(), connections_.waiter(), tracker_.reader(), regions_);
  }
  return {};
}

// Few are in flight on a short path, so that postcopy's stream can turn to where the faults are.
bool OfferWindow::has_room_to_spare() const {
  const std::size_t count = in_flight_.size() + kKeptForUrgent;
  return has_room() && (count < Staging::kFirstSlots ||
                        (count < builder_.staging().count() &&
                         compressed_share_ * static_cast<double>(payload_in_flight_) <
                             static_cast<double>(path_.window())));
}

double OfferWindow::link_rate() const { return path_.rate_within(rate_limiter_.rate(), is_local_); }

bool OfferWindow::is_compression_faster() const { return compression_.outruns(link_rate()); }

// While the encoders are behind, the link has time for an offer as it is. That also shows how fast
// the link really is.
OfferBuilder::Form OfferWindow::choose_form() {
  return {.way = is_pushing() ? Offer::Way::kPushed : Offer::Way::kRead,
          .compresses = terms_.compresses && is_compression_faster() &&
                        !std::exchange(are_encoders_behind_, false) && compression_.takes_next(),
          .is_far = !is_local_ && path_.is_long()};
}

OfferWindow::Entry& OfferWindow::take_draft() {
  // The entry comes first, so that no lack of memory can lose the draft's pages.
  Entry& entry = in_flight_[builder_.next_number()];
  entry.draft = builder_.take();
  payload_in_flight_ += entry.draft.payload;
  return entry;
}

void OfferWindow::charge(Entry& entry) {
  const double share = entry.draft.form.compresses ? compressed_share_ : 1;
  entry.charged = static_cast<std::uint64_t>(share * static_cast<double>(entry.draft.payload));
  const std::int64_t due = static_cast<std::int64_t>(entry.charged) + undercharged_;
  undercharged_ = std::min<std::int64_t>(due, 0);
  schedule(due - undercharged_);
}

Expected<> OfferWindow::submit() {
  unsent_.push_back(builder_.next_number());
  Entry& entry = take_draft();
  charge(entry);
  follow_limit();
  if (entry.draft.offer.way == Offer::Way::kPushed) --terms_.pushes;
  if (entry.draft.is_to_be_encoded) encoders_->submit(job_for(entry.draft));
  VERBENA_TRY(send_due());
  return {};
}

Expected<> OfferWindow::send_urgently(PageRange& range) {
  const bool fits = regions_[range.region].grid.bytes_of(range.pages).size <= kMaxEnclosed;
  builder_.begin({.way = terms_.may_enclose && fits ? Offer::Way::kEnclosed : Offer::Way::kRead});
  VERBENA_TRY(builder_.add(range.region, range.pages));
  Entry& entry = take_draft();
  OfferBuilder::Draft& draft = entry.draft;
  if (draft.is_to_be_encoded)
    take_encoded(entry, VERBENA_TRY(encoders_->encode_now(job_for(draft))));
  Offer offer = draft.offer;
  if (offer.way == Offer::Way::kEnclosed) {
    const std::span<const std::byte> bytes = gather(draft, offer, regions_);
    offer.enclosed.assign(bytes.begin(), bytes.end());
    builder_.release(draft);
  }
  connections_.send_on_return_path(encode(offer), offer.enclosed.size());
  return {};
}

void OfferWindow::take_encoded(Entry& entry, EncoderPool::Result result) {
  OfferBuilder::Draft& draft = entry.draft;
  draft.offer = std::move(result.offer);
  draft.slot_used = result.size;
  entry.saved = draft.payload - result.size;
  if (!draft.form.compresses) return;
  undercharged_ += static_cast<std::int64_t>(result.size - entry.charged);
  if (result.tried != draft.payload) return;
  compressed_share_ = static_cast<double>(result.size) / static_cast<double>(draft.payload);
  compression_.on_tried(draft.payload, result.size, result.took);
}

// Returns when to look again. The encoders wake this thread themselves.
Expected<Time> OfferWindow::send_due() {
  for (; !unsent_.empty(); unsent_.pop_front()) {
    if (unsent_.size() == 1 && is_held()) return due_;
    Entry& entry = in_flight_[unsent_.front()];
    if (entry.draft.is_to_be_encoded) {
      std::optional<EncoderPool::Result> result = VERBENA_TRY(encoders_->take_encoded());
      if (!result) break;
      take_encoded(entry, std::move(*result));
    }
    VERBENA_TRY(send(entry));
  }
  return is_held() ? due_ : Time::max();
}

Expected<> OfferWindow::send(Entry& entry) {
  Offer offer = entry.draft.offer;
  if (is_of_the_state(offer, regions_)) {
    stats_.report().bytes.control += entry.draft.payload;
    stats_.report().bytes.saved += entry.saved;
  }
  if (offer.way == Offer::Way::kPushed) {
    VERBENA_TRY(
        connections_.send_on_lane(gather(entry.draft, offer, regions_), entry.draft.slot->lkey));
  } else {
    entry.ticket = path_.begin(Clock::now());
  }
  connections_.send(encode(offer));
  return {};
}

Expected<std::optional<Message>> OfferWindow::receive(Time until) {
  const std::size_t unsent_before = unsent_.size();
  const bool has_new_limit = builder_.is_empty() && follow_limit();
  const Time next_due = VERBENA_TRY(send_due());
  until = std::min({until, next_due, stats_.show_progress()});
  // The caller may have been waiting for those to leave, or for the old limit.
  if (unsent_.size() != unsent_before || has_new_limit) until = Time();
  std::optional<Message> message = VERBENA_TRY(decode_received(connections_.receive(until)));
  VERBENA_TRY(send_due());
  const Ack* ack = message ? std::get_if<Ack>(&*message) : nullptr;
  if (ack == nullptr) return message;
  for (const std::uint64_t number : ack->offers) VERBENA_TRY(acknowledge(number));

  if (!is_local_) {
    // A window of compressed bytes needs more slots.
    builder_.staging().grow_to(static_cast<std::uint64_t>(static_cast<double>(path_.window()) /
                                                          std::max(compressed_share_, 0.125)));
  }
  if (terms_.compresses) {
    are_encoders_behind_ = unsent_.size() > std::max(EncoderPool::suitable_count() + 1,
                                                     in_flight_.size() - unsent_.size());
    encoders_->allow_compression(is_compression_faster());
    encoders_->set_effort(compression_.effort_for(link_rate()));
  }
  return std::nullopt;
}

Expected<> OfferWindow::acknowledge(std::uint64_t number) {
  if (!in_flight_.contains(number) || std::ranges::count(unsent_, number) != 0) {
    return violation("an acknowledgement of no offer");
  }
  const auto node = in_flight_.extract(number);
  Entry& entry = node.mapped();
  has_been_acknowledged_ = true;
  payload_in_flight_ -= entry.draft.payload;
  if (entry.ticket) path_.end(*entry.ticket, entry.draft.payload - entry.saved, Clock::now());
  builder_.release(entry.draft);
  if (!is_of_the_state(entry.draft.offer, regions_)) {
    stats_.landed(tally_of(entry.draft.offer, regions_));
  }
  return {};
}

std::uint64_t OfferWindow::saved_in_flight() const {
  std::uint64_t saved = 0;
  for (const auto& [number, entry] : in_flight_) saved += entry.saved;
  return saved;
}

std::uint64_t OfferWindow::take_back() {
  const auto make_dirty = [this](const Offer& offer) -> std::uint64_t {
    if (is_of_the_state(offer, regions_)) return 0;
    for (const Extent& extent : offer.extents) tracker_.dirty(extent.region).add(extent.pages);
    return tally_of(offer, regions_).payload;
  };
  make_dirty(builder_.take().offer);
  std::uint64_t payload = 0;
  for (const auto& [number, entry] : in_flight_) payload += make_dirty(entry.draft.offer);
  return payload;
}

}  // namespace verbena::migration
