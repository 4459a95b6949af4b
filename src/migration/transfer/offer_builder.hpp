#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "memory/region.hpp"
#include "memory/tracking/tracker.hpp"
#include "migration/transfer/encoder_pool.hpp"
#include "migration/transfer/staging.hpp"
#include "rdma/registration_cache.hpp"
#include "session/connection_group.hpp"
#include "stats/stats.hpp"

namespace verbena::migration {

// Turns dirty pages into offers: leaves out zeros, makes the rest readable, and holds what an offer
// needs until it is acknowledged. Pages are offered where they lie if that is safe, and are
// otherwise copied or sealed into a small staging area. The migrating thread uses it.
class OfferBuilder {
 public:
  OfferBuilder(ConnectionGroup& connections, memory::Tracker& tracker,
               std::span<const memory::Region> regions, std::uint64_t max_bandwidth);

  // Call it once writes are watched: a page discarded before that would be pinned and stale.
  Result<> prepare(bool pin_all);
  void end_round() { ++round_; }
  // For postcopy: the pages will not change again, so none needs a checksum.
  void trust_all() { is_trusting_ = true; }

  // Whether a new offer may be begun.
  [[nodiscard]] bool has_room() const;
  // Takes pages from the front of `dirty` until the offer is full.
  Result<> add(std::uint32_t region, memory::PageRun& dirty);
  [[nodiscard]] bool is_empty() const { return draft_.offer.extents.empty(); }
  [[nodiscard]] bool is_full() const;
  [[nodiscard]] std::uint64_t payload() const { return payload_; }
  // Ends the offer. It then comes out of `take_ready`, in its turn and once it is sealed; the
  // session's waiter is woken for that.
  void queue();
  Result<std::optional<Offer>> take_ready();
  [[nodiscard]] bool has_queued() const { return !queued_.empty(); }
  // Ends the offer, ahead of those.
  Result<Offer> take_now();

  Result<Tally> acknowledge(std::uint64_t number);
  [[nodiscard]] bool is_idle() const { return in_flight_.empty(); }
  [[nodiscard]] std::size_t in_flight() const { return in_flight_.size(); }
  // The link has broken: makes dirty again what was not acknowledged, and returns its payload.
  std::uint64_t take_back();

  // For memory that no longer changes, and travels plain: the pages that are registered along with
  // `page`, and where they can be read, if the device takes them.
  [[nodiscard]] memory::PageRun chunk_around(std::uint32_t region, std::uint64_t page) const;
  std::optional<Extent> key_for(std::uint32_t region, memory::PageRun chunk);

 private:
  struct InFlight {
    Offer offer;
    std::span<std::byte> slot;
    std::vector<rdma::RegistrationCache::Lease> leases;
  };

  // These return how many pages they took.
  std::uint64_t add_holes(std::uint32_t region, memory::PageRun pages);
  Result<std::uint64_t> add_data(std::uint32_t region, memory::PageRun pages);
  // None, if they cannot be read where they lie.
  std::uint64_t add_in_place(std::uint32_t region, memory::PageRun pages);
  Result<std::uint64_t> add_staged(std::uint32_t region, memory::PageRun pages, bool is_at_risk);
  // `copy` has their bytes, unless they are to be read from the region.
  std::uint64_t add_runs(std::uint32_t region, std::span<const memory::ZeroScanner::Run> runs,
                         rdma::RemoteAddress source, std::span<const std::byte> copy = {});
  [[nodiscard]] std::size_t extents_left() const {
    return kMaxExtents - draft_.offer.extents.size();
  }
  void append(Extent extent, std::span<const std::byte> copy = {});
  EncoderPool::Job end_offer();

  ConnectionGroup& connections_;
  memory::Tracker& tracker_;
  memory::ZeroScanner zeros_{tracker_.reader()};
  const bool pins_;
  const std::span<const memory::Region> regions_;
  const std::uint64_t largest_payload_;
  bool pin_all_ = false;
  bool is_trusting_ = false;
  std::uint32_t round_ = 0;

  // `prepare` makes the staging area, and one of the other two: the second if pages are encrypted.
  std::optional<Staging> staging_;
  std::optional<rdma::RegistrationCache> registrations_;
  std::optional<EncoderPool> encoders_;

  InFlight draft_;                                 // The offer that is being made.
  std::vector<std::span<const std::byte>> plain_;  // As in Sealers::Job.
  std::uint64_t payload_ = 0;
  std::uint64_t examined_ = 0;
  std::size_t slot_used_ = 0;

  std::map<std::uint64_t, InFlight> in_flight_;
  std::deque<std::uint64_t> queued_;  // Of those, the ones that have not left yet.
};

}  // namespace verbena::migration
