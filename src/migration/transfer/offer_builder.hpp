#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "memory/region.hpp"
#include "memory/tracking/tracker.hpp"
#include "migration/transfer/page_codec.hpp"
#include "migration/transfer/staging.hpp"
#include "rdma/registration_cache.hpp"
#include "session/connection_group.hpp"

namespace verbena::migration {

// Turns dirty pages into offers: leaves out zeros, and makes the rest readable. Pages are offered
// where they lie if that is safe, and otherwise get room in a small staging area. The migrating
// thread uses it.
class OfferBuilder {
 public:
  // An offer, with what it needs until it is acknowledged.
  struct Draft {
    Offer offer;
    std::uint32_t round = 0;
    std::span<std::byte> slot;
    std::vector<rdma::RegistrationCache::Lease> leases;
    // If the pages are still to be encoded, as in EncoderPool::Job.
    std::vector<std::span<const std::byte>> plain;
  };

  OfferBuilder(const session::ConnectionGroup& connections, memory::Tracker& tracker,
               std::span<const memory::Region> regions);

  [[nodiscard]] const PageCodec& codec() const { return *codec_; }

  // Call it once writes are watched: a page discarded before that would be pinned and stale.
  Expected<> prepare(bool pin_all);
  // Call it between offers. Under a bandwidth limit, offers are smaller.
  void set_max_bandwidth(std::uint64_t bytes_per_second);
  void end_round() { ++round_; }
  // For postcopy: the pages will not change again, so none needs a checksum.
  void trust_all() { is_trusting_ = true; }

  // Whether a new offer may be begun.
  [[nodiscard]] bool has_slot() const { return staging_->has_slot(); }
  // Takes pages from the front of `dirty` until the offer is full.
  Expected<> add(std::uint32_t region, memory::PageRun& dirty);
  [[nodiscard]] bool is_empty() const { return draft_.offer.extents.empty(); }
  [[nodiscard]] bool is_full() const;
  [[nodiscard]] std::uint64_t payload() const { return payload_; }
  [[nodiscard]] std::uint64_t next_number() const { return draft_.offer.number; }
  // Ends the offer, and begins the next.
  Draft take();
  void release(const Draft& acknowledged);

  // For memory that no longer changes, and travels plain: the pages that are registered along with
  // `page`, and where they can be read, if the device takes them.
  [[nodiscard]] memory::PageRun chunk_around(std::uint32_t region, std::uint64_t page) const;
  std::optional<Extent> rkey_for(std::uint32_t region, memory::PageRun chunk);

 private:
  // These return how many pages they took.
  std::uint64_t add_holes(std::uint32_t region, memory::PageRun pages);
  Expected<std::uint64_t> add_data(std::uint32_t region, memory::PageRun pages);
  // None, if they cannot be read where they lie.
  std::uint64_t add_in_place(std::uint32_t region, memory::PageRun pages);
  Expected<std::uint64_t> add_staged(std::uint32_t region, memory::PageRun pages, bool is_at_risk);
  // `copy` has their bytes, unless they are to be read from the region.
  std::uint64_t add_runs(std::uint32_t region, std::span<const memory::ZeroScanner::Run> runs,
                         rdma::RemoteAddress source, std::span<const std::byte> copy = {});
  [[nodiscard]] std::size_t extents_left() const {
    return kMaxExtents - draft_.offer.extents.size();
  }
  void append(Extent extent, std::span<const std::byte> copy = {});

  const rdma::ProtectionDomain& domain_;
  const std::unique_ptr<const PageCodec> codec_;
  memory::Tracker& tracker_;
  memory::ZeroScanner zeros_{tracker_.reader()};
  const bool pins_ = domain_.device().pins;
  const std::span<const memory::Region> regions_;
  std::uint64_t largest_payload_ = kStretch;
  bool pin_all_ = false;
  bool is_trusting_ = false;
  std::uint32_t round_ = 0;

  // `prepare` makes these, and the second only for plain pages.
  std::optional<Staging> staging_;
  std::optional<rdma::RegistrationCache> registrations_;

  Draft draft_;  // The offer that is being made.
  std::uint64_t payload_ = 0;
  std::uint64_t examined_ = 0;
  std::size_t slot_used_ = 0;
};

}  // namespace verbena::migration
