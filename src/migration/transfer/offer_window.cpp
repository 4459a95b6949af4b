#include "migration/transfer/offer_window.hpp"

#include <algorithm>

#include "base/try.hpp"
#include "migration/transfer/tallies.hpp"

namespace verbena::migration {

OfferWindow::OfferWindow(session::ConnectionGroup& connections, Stats& stats,
                         memory::Tracker& tracker, std::span<const memory::Region> regions,
                         const SendOptions& options)
    : connections_(connections),
      stats_(stats),
      tracker_(tracker),
      regions_(regions),
      limits_(options, [&waiter = connections.waiter()] { waiter.wake(); }),
      builder_(connections, tracker, regions) {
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
  VERBENA_TRY(builder_.prepare(pin_all));
  if (!builder_.codec().is_plain()) {
    encoders_.emplace(connections_.data_key(), connections_.waiter(), tracker_.reader(), regions_);
  }
  return {};
}

EncoderPool::Job OfferWindow::take_draft() {
  // The entry comes first, so that no lack of memory can lose the draft's pages.
  OfferBuilder::Draft& draft = in_flight_[builder_.next_number()];
  draft = builder_.take();
  return {draft.offer, draft.round, std::move(draft.plain)};
}

Expected<> OfferWindow::submit() {
  unsent_.push_back(builder_.next_number());
  schedule(builder_.payload());
  EncoderPool::Job job = take_draft();
  follow_limit();
  if (encoders_) encoders_->submit(std::move(job));
  VERBENA_TRY(send_due());
  return {};
}

Expected<> OfferWindow::send_urgently() {
  EncoderPool::Job job = take_draft();
  const Offer offer = encoders_ ? VERBENA_TRY(encoders_->encode_now(std::move(job))) : job.offer;
  connections_.send_on_return_path(encode(offer));
  return {};
}

// Returns when to look again. The encoders wake this thread themselves.
Expected<Time> OfferWindow::send_due() {
  for (; !unsent_.empty(); unsent_.pop_front()) {
    if (unsent_.size() == 1 && is_held()) return due_;
    const std::optional<Offer> offer =
        encoders_ ? VERBENA_TRY(encoders_->take_encoded()) : in_flight_[unsent_.front()].offer;
    if (!offer) break;
    connections_.send(encode(*offer));
  }
  return is_held() ? due_ : Time::max();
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
  return std::nullopt;
}

Expected<> OfferWindow::acknowledge(std::uint64_t number) {
  if (!in_flight_.contains(number) || std::ranges::count(unsent_, number) != 0) {
    return violation("an acknowledgement of no offer");
  }
  const auto entry = in_flight_.extract(number);
  builder_.release(entry.mapped());
  stats_.landed(tally_of(entry.mapped().offer, regions_));
  return {};
}

std::uint64_t OfferWindow::take_back() {
  const auto make_dirty = [this](const Offer& offer) {
    for (const Extent& extent : offer.extents) tracker_.dirty(extent.region).add(extent.pages);
  };
  make_dirty(builder_.take().offer);
  std::uint64_t payload = 0;
  for (const auto& [number, sent] : in_flight_) {
    make_dirty(sent.offer);
    payload += tally_of(sent.offer, regions_).payload;
  }
  return payload;
}

}  // namespace verbena::migration
