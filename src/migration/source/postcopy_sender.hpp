#pragma once

#include <deque>
#include <optional>
#include <span>

#include "migration/transfer/offer_window.hpp"

namespace verbena::migration {

// The source's side of postcopy, on one group of connections. It owes the tracker's dirty pages.
// Requests are answered first. Once the handover is committed, the rest streams out behind them.
class PostcopySender {
 public:
  PostcopySender(session::ConnectionGroup& connections, Stats& stats, memory::Tracker& tracker,
                 std::span<const memory::Region> regions, const SendOptions& options,
                 OfferWindow::Terms terms);

  [[nodiscard]] OfferWindow& window() { return window_; }

  // Gets all that it will need. The first time, that is before the pause, so that a shortage
  // cannot cost the workload.
  Expected<> prepare() { return window_.prepare(false); }
  // Serves until another message comes, and returns that; or nothing, at `until` or a wake-up.
  Expected<std::optional<Message>> serve(Time until);
  Expected<> start_streaming(bool pin_all, bool has_had_break);
  // After a break. Returns the payload that was in flight.
  std::uint64_t take_back() { return window_.take_back(); }
  [[nodiscard]] std::uint64_t saved_in_flight() const { return window_.saved_in_flight(); }

 private:
  Expected<> find_holes();
  Expected<bool> take(const Message& message);
  Expected<> answer_requests();
  Expected<> give_rkeys();
  std::optional<Extent> rkey_for(std::uint32_t index, memory::PageRun chunk);
  bool is_readable(std::uint32_t index, memory::PageRun pages);
  Expected<bool> offer_next();
  Expected<> fill_offer(PageRange range);
  [[nodiscard]] PageRange stretch_around(const PageRange& range) const;
  [[nodiscard]] std::optional<PageRange> next_stretch();

  session::ConnectionGroup& connections_;
  Stats& stats_;
  memory::Tracker& tracker_;
  const std::span<const memory::Region> regions_;
  OfferWindow window_;
  OfferBuilder& builder_ = window_.builder();
  memory::ZeroScanner zeros_{tracker_.reader()};
  bool has_found_holes_ = false;
  bool is_wary_ = false;
  bool is_streaming_ = false;

  std::deque<PageRange> requests_;
  std::deque<PageRange> hints_;  // The latest last.
  // Where the rkeys and the stream go on: at the first page of each.
  PageRange rkey_cursor_;
  PageRange stream_cursor_;
};

}  // namespace verbena::migration
