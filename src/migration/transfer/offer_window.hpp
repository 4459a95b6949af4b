#pragma once

#include <deque>
#include <map>
#include <optional>

#include "compression/policy.hpp"
#include "migration/transfer/encoder_pool.hpp"
#include "migration/transfer/offer_builder.hpp"
#include "stats/limits.hpp"
#include "stats/path_estimate.hpp"
#include "stats/rate_limiter.hpp"
#include "stats/stats.hpp"

namespace verbena::migration {

// The source's one way of sending offers. It chooses their form, has them encoded, holds them to
// the bandwidth limit, sends them in order, and keeps them until they are acknowledged. It lasts as
// long as one group of connections, and the migrating thread uses it.
class OfferWindow {
 public:
  // What the two ends have agreed on.
  struct Terms {
    bool compresses = false;
    bool may_enclose = false;
    std::uint8_t pushes = 0;
  };

  OfferWindow(session::ConnectionGroup& connections, Stats& stats, memory::Tracker& tracker,
              std::span<const memory::Region> regions, const SendOptions& options, Terms terms);

  // As OfferBuilder::prepare.
  Expected<> prepare(bool pin_all);
  [[nodiscard]] OfferBuilder& builder() { return builder_; }
  // Whether a new offer may be begun.
  [[nodiscard]] bool has_room() const {
    return in_flight_.size() < kMaxOffersInFlight && builder_.staging().has_slot();
  }
  // The same, but only if the path needs another, and room stays for urgent ones.
  [[nodiscard]] bool has_room_to_spare() const;

  // In the pause: the next offers bring their bytes along, which saves a round trip.
  void begin_pushing() { is_pushing_ = has_been_acknowledged_; }
  [[nodiscard]] bool is_pushing() const { return is_pushing_ && room_to_push() != 0; }
  [[nodiscard]] std::uint64_t room_to_push() const { return terms_.pushes * Staging::kSmallSlot; }
  // Ends the builder's offer. It leaves in its turn, now or during a later `receive`.
  Expected<> submit();
  // For a fault: makes an offer from the front of `range`. It leaves at once, on the return path,
  // and whatever the limit.
  Expected<> send_urgently(PageRange& range);
  // Takes up a new bandwidth limit, and says whether there was one. `submit` and `receive` do so
  // too. Call it only between offers: one that was filled for a high limit could wait for minutes
  // under a low one.
  bool follow_limit();
  // Counts other bytes towards the limit. Call it only while no offer is unsent.
  void schedule(std::uint64_t size) { due_ = rate_limiter_.schedule(size, Clock::now()); }
  // Whether the limit holds back the latest offer, or those bytes, and until when. Nothing more may
  // be submitted or scheduled meanwhile.
  [[nodiscard]] bool is_held() const { return Clock::now() < due_; }
  [[nodiscard]] Time due() const { return due_; }
  [[nodiscard]] bool has_unsent() const { return !unsent_.empty(); }
  [[nodiscard]] bool is_idle() const { return in_flight_.empty(); }

  // As ConnectionGroup::receive, but it takes the acknowledgements itself, and shows progress.
  Expected<std::optional<Message>> receive(Time until);
  // After a break: makes dirty again what was not acknowledged, and returns the payload in flight.
  std::uint64_t take_back();
  // What compression took off the offers that have been sent and not acknowledged.
  [[nodiscard]] std::uint64_t saved_in_flight() const;

 private:
  struct Entry {
    OfferBuilder::Draft draft;
    std::uint64_t saved = 0;    // By compression.
    std::uint64_t charged = 0;  // To the bandwidth limit.
    std::optional<PathEstimate::Ticket> ticket;
  };

  OfferBuilder::Form choose_form();
  [[nodiscard]] double link_rate() const;
  [[nodiscard]] bool is_compression_faster() const;
  Entry& take_draft();
  void charge(Entry& entry);
  void take_encoded(Entry& entry, EncoderPool::Result result);
  Expected<Time> send_due();
  Expected<> send(Entry& entry);
  Expected<> acknowledge(std::uint64_t number);

  session::ConnectionGroup& connections_;
  Stats& stats_;
  memory::Tracker& tracker_;
  const std::span<const memory::Region> regions_;
  const bool is_local_ = connections_.control().is_local();
  Terms terms_;  // Its pushes are those that are left.
  const Limits limits_;
  RateLimiter rate_limiter_{0};
  Time due_;
  PathEstimate path_;
  bool has_been_acknowledged_ = false;  // So the destination has posted its receives.
  bool is_pushing_ = false;

  compression::Policy compression_{EncoderPool::suitable_count()};
  double compressed_share_ = 1;    // Of the latest offer.
  std::int64_t undercharged_ = 0;  // The limit is charged before an offer's size is known.
  bool are_encoders_behind_ = false;

  OfferBuilder builder_;
  std::map<std::uint64_t, Entry> in_flight_;
  std::uint64_t payload_in_flight_ = 0;
  std::deque<std::uint64_t> unsent_;     // Of those, the ones that have not left yet.
  std::optional<EncoderPool> encoders_;  // Unless pages always travel plain.
};

}  // namespace verbena::migration
