#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>

#include "memory/tracking/tracker.hpp"
#include "migration/transfer/offer_builder.hpp"
#include "session/connection_group.hpp"
#include "stats/rate_limiter.hpp"
#include "stats/stats.hpp"

namespace verbena::migration {

// The source's side of the data path: offers and state go out within the window and the bandwidth
// limit, and acknowledgements come back. Every wait ends at a cancel, or at the deadline.
class PrecopySender {
 public:
  PrecopySender(ConnectionGroup& connections, const rdma::Waiter& waiter, Stats& stats,
                memory::Tracker& tracker, std::span<const memory::Region> regions,
                std::uint64_t max_bandwidth);

  Result<> prepare(bool pin_all) { return offers_.prepare(pin_all); }
  // Past it, calls fail with ErrorCode::kNotConverging.
  void set_deadline(Time deadline) { deadline_ = deadline; }

  void begin_round(const Round& round);
  // Moves the dirty pages of `part` into offers, and sends those that fill up.
  Result<> offer(std::uint32_t region, memory::PageRun part);
  // Sends the offer that is being made, full or not.
  Result<> flush();
  // Both return once every page that was offered has landed.
  Result<> drain();
  Result<> end_round();
  // Waits while too many messages lack credit.
  Result<> send(const Message& message);
  Result<> send_state(std::span<const std::byte> state);

  // Takes an acknowledgement, or returns any other message, or sleeps until `until` at most.
  Result<std::optional<Message>> step(Time until);
  Result<> sleep_until(Time time);
  // The link has broken. Returns the payload that was in flight.
  std::uint64_t take_back() { return offers_.take_back(); }

 private:
  Result<> send_ready();
  Result<> wait_for(const std::function<bool()>& is_done, Time check_at = Time::max());

  ConnectionGroup& connections_;
  const rdma::Waiter& waiter_;
  Stats& stats_;
  memory::Tracker& tracker_;
  OfferBuilder offers_;
  RateLimiter rate_limiter_;
  Time deadline_ = Time::max();
};

}  // namespace verbena::migration
