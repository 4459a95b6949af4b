#pragma once

#include "qemu/format/saved_guest.hpp"
#include "qemu/restore/transport.hpp"
#include "stats/limits.hpp"
#include "stats/rate_limiter.hpp"
#include "stats/stats.hpp"

namespace verbena::qemu {

// The stream that a QEMU destination reads, and the account of the pages that it has been sent.
class StreamWriter {
 public:
  StreamWriter(Transport& transport, const SavedGuest& guest, Stats& stats,
               const SendOptions& options);

  [[nodiscard]] Transport& transport() const { return transport_; }
  [[nodiscard]] const SavedGuest& guest() const { return guest_; }
  [[nodiscard]] Encoder& out() { return out_; }

  // Sends what `out` holds.
  Expected<> flush();
  // Then also waits until the transport is ready. Over RDMA, that shows that QEMU has read it all
  // and has no objection.
  Expected<> flush_and_confirm();
  // What follows kEof. A QEMU that expects a description waits for one, so there always is one.
  [[nodiscard]] Bytes description() const;

  [[nodiscard]] const memory::PageSet& sent(std::size_t block) const { return sent_[block]; }
  void mark_sent(std::size_t block, SavedGuest::Stretch stretch, bool is_requested = false);
  // When the bandwidth limit allows more.
  [[nodiscard]] Time next_turn();
  // Sleeps until then, even if the limit changes meanwhile, or until `is_disturbed` says so.
  Expected<> await_turn(const std::function<bool()>& is_disturbed = {});
  // Of the pages that travelled inside messages.
  [[nodiscard]] std::uint64_t payload_in_stream() const { return payload_in_stream_; }

  // Adds records for those of `pages` that are not sent yet, until `out` holds `limit` bytes.
  // Returns the first page that it did not get to.
  Expected<std::uint64_t> add_pages(std::size_t block, memory::PageRun pages, std::size_t limit,
                                    bool is_requested = false);

 private:
  Expected<> add_stretch(std::size_t block, SavedGuest::Stretch stretch);

  Transport& transport_;
  const SavedGuest& guest_;
  Stats& stats_;
  const Limits limits_;
  bool must_decline_postcopy_;
  RateLimiter rate_limiter_;
  Time next_turn_;
  Encoder out_;
  std::vector<memory::PageSet> sent_;
  std::uint64_t payload_in_stream_ = 0;
};

}  // namespace verbena::qemu
