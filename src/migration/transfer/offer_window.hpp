#pragma once

#include <deque>
#include <map>
#include <optional>

#include "migration/transfer/encoder_pool.hpp"
#include "migration/transfer/offer_builder.hpp"
#include "stats/limits.hpp"
#include "stats/rate_limiter.hpp"
#include "stats/stats.hpp"

namespace verbena::migration {

// The source's one way of sending offers. It has them encoded, holds them to the bandwidth limit,
// sends them in order, and keeps them until they are acknowledged. It lasts as long as one group of
// connections, and the migrating thread uses it.
class OfferWindow {
 public:
  OfferWindow(session::ConnectionGroup& connections, Stats& stats, memory::Tracker& tracker,
              std::span<const memory::Region> regions, const SendOptions& options);

  // As OfferBuilder::prepare.
  Expected<> prepare(bool pin_all);
  [[nodiscard]] OfferBuilder& builder() { return builder_; }
  // Whether a new offer may be begun, if at most so many are to be in flight.
  [[nodiscard]] bool has_room(std::size_t most = kMaxOffersInFlight) const {
    return in_flight_.size() < most && builder_.has_slot();
  }

  // Ends the builder's offer. It leaves in its turn, now or during a later `receive`.
  Expected<> submit();
  // Ends it too, but for a fault: it leaves at once, on the return path, and whatever the limit.
  Expected<> send_urgently();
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

 private:
  EncoderPool::Job take_draft();
  Expected<Time> send_due();
  Expected<> acknowledge(std::uint64_t number);

  session::ConnectionGroup& connections_;
  Stats& stats_;
  memory::Tracker& tracker_;
  const std::span<const memory::Region> regions_;
  const Limits limits_;
  RateLimiter rate_limiter_{0};
  Time due_;
  OfferBuilder builder_;
  std::map<std::uint64_t, OfferBuilder::Draft> in_flight_;
  std::deque<std::uint64_t> unsent_;     // Of those, the ones that have not left yet.
  std::optional<EncoderPool> encoders_;  // Unless pages travel plain.
};

}  // namespace verbena::migration
