#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>

#include "migration/transfer/offer_window.hpp"

namespace verbena::migration {

// The source's side of precopy, on one group of connections: it offers dirty pages.
// Every wait ends at a cancel, or at the deadline.
class PrecopySender {
 public:
  PrecopySender(session::ConnectionGroup& connections, Stats& stats, memory::Tracker& tracker,
                std::span<const memory::Region> regions, const SendOptions& options,
                OfferWindow::Terms terms);

  [[nodiscard]] OfferWindow& window() { return window_; }

  Expected<> prepare(bool pin_all) { return window_.prepare(pin_all); }
  // Past it, calls fail with ErrorCode::kNotConverging.
  void set_deadline(Time deadline) { deadline_ = deadline; }

  void begin_round(const Round& round);
  // Moves the dirty pages of `part` into offers, and sends those that fill up. It asks
  // `should_stop` after each of those; if that says so, the other pages stay dirty.
  Expected<> offer(std::uint32_t region, memory::PageRun part,
                   const std::function<bool()>& should_stop = {});
  // Sends the offer that is being made, full or not.
  Expected<> flush();
  // Both return once every page that was offered has landed.
  Expected<> drain();
  Expected<> end_round();
  // Waits while too many messages lack credit.
  Expected<> send(const Message& message);

  // Takes an acknowledgement, or returns any other message, or sleeps until `until` at most.
  Expected<std::optional<Message>> step(Time until);
  Expected<> sleep_until(Time time);
  // After a break. Returns the payload that was in flight.
  std::uint64_t take_back() { return window_.take_back(); }

 private:
  Expected<> wait_for(const std::function<bool()>& is_done, Time check_at = Time::max());

  session::ConnectionGroup& connections_;
  Stats& stats_;
  memory::Tracker& tracker_;
  OfferWindow window_;
  OfferBuilder& builder_ = window_.builder();
  Time deadline_ = Time::max();
};

}  // namespace verbena::migration
