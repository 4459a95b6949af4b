#pragma once

#include <deque>
#include <optional>
#include <span>

#include "memory/tracking/tracker.hpp"
#include "migration/transfer/offer_builder.hpp"
#include "session/connection_group.hpp"
#include "stats/rate_limiter.hpp"

namespace verbena::migration {

// The source's side of postcopy, on one link. The tracker's dirty pages are those that it owes.
// Requests are answered first; once the handover is committed, the rest streams out behind them.
class PostcopySender {
 public:
  PostcopySender(ConnectionGroup& connections, Stats& stats, memory::Tracker& tracker,
                 std::span<const memory::Region> regions, std::uint64_t max_bandwidth);

  // Gets all that it will need. On the first link that is before the pause, so that a shortage
  // cannot cost the workload.
  Result<> prepare() { return offers_.prepare(false); }
  // Serves until another message comes, and returns that; or nothing, at `until` or a wake-up.
  Result<std::optional<Message>> serve(Time until);
  Result<> start_streaming(bool pin_all, bool has_had_break);
  // The link has broken. Returns the payload that was in flight.
  std::uint64_t take_back() { return offers_.take_back(); }

 private:
  Result<> find_holes();
  Result<bool> take(const Message& message);
  Result<> answer_requests();
  Result<> give_keys();
  std::optional<Extent> key_for(std::uint32_t index, memory::PageRun chunk);
  bool is_readable(std::uint32_t index, memory::PageRun pages);
  Result<> send_ready();
  Result<bool> offer_next();
  Result<> fill_offer(PageRange range);
  [[nodiscard]] PageRange stretch_around(const PageRange& range) const;
  [[nodiscard]] std::optional<PageRange> next_stretch();

  ConnectionGroup& connections_;
  Stats& stats_;
  memory::Tracker& tracker_;
  const std::span<const memory::Region> regions_;
  OfferBuilder offers_;
  RateLimiter rate_limiter_;
  memory::ZeroScanner zeros_{tracker_.reader()};
  bool has_found_holes_ = false;
  bool is_wary_ = false;
  bool is_streaming_ = false;

  std::deque<PageRange> requests_;
  std::deque<PageRange> hints_;  // The latest last.
  // Where the keys and the stream go on: at the first page of each.
  PageRange key_cursor_;
  PageRange stream_cursor_;
  std::optional<Time> paced_until_;  // While the latest offer waits for the bandwidth limit.
};

}  // namespace verbena::migration
