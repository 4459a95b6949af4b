#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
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
  // How an offer is to travel.
  struct Form {
    Offer::Way way = Offer::Way::kRead;
    bool compresses = false;
    bool is_far = false;  // The path is so long that a copy costs less than a further READ.
  };

  // An offer, with what it needs until it is acknowledged.
  struct Draft {
    Offer offer;
    std::uint32_t round = 0;
    Form form;
    std::uint64_t payload = 0;
    std::optional<Staging::Slot> slot;
    std::size_t slot_used = 0;
    std::vector<rdma::RegistrationCache::Lease> leases;
    bool is_to_be_encoded = false;
    std::vector<std::span<const std::byte>> plain;  // Then as in EncoderPool::Job.
  };

  // `choose_form` is called as each offer is begun.
  OfferBuilder(const session::ConnectionGroup& connections, memory::Tracker& tracker,
               std::span<const memory::Region> regions, std::function<Form()> choose_form);

  [[nodiscard]] const PageCodec& codec() const { return *codec_; }

  // Call it once writes are watched: a page discarded before that would be pinned and stale.
  Expected<> prepare(bool pin_all, bool has_large_slots);
  // Call it between offers. Under a bandwidth limit, offers are smaller.
  void set_max_bandwidth(std::uint64_t bytes_per_second);
  void end_round() { ++round_; }
  // For postcopy: the pages will not change again, so none needs a checksum.
  void trust_all() { is_trusting_ = true; }

  // A new offer may be begun only while it has a slot.
  [[nodiscard]] Staging& staging() { return *staging_; }
  [[nodiscard]] const Staging& staging() const { return *staging_; }
  // Begins an offer in another form than the chosen one.
  void begin(const Form& form);
  // Takes pages from the front of `dirty` until the offer is full.
  Expected<> add(std::uint32_t region, memory::PageRun& dirty);
  [[nodiscard]] bool is_empty() const { return draft_.offer.extents.empty(); }
  [[nodiscard]] bool is_full() const;
  [[nodiscard]] std::uint64_t next_number() const { return draft_.offer.number; }
  // Ends the offer, and begins the next.
  Draft take();
  void release(Draft& finished);

  // The state follows the last region, in offers of its own. It outlives this.
  void begin_state(std::span<std::byte> state);
  [[nodiscard]] bool has_state_left() const { return state_done_ < state_.size(); }
  // Fills an offer with it.
  void add_state();

  // For memory that no longer changes, and travels plain: the pages that are registered along with
  // `page`, and where they can be read, if the device takes them.
  [[nodiscard]] memory::PageRun chunk_around(std::uint32_t region, std::uint64_t page) const;
  std::optional<Extent> rkey_for(std::uint32_t region, memory::PageRun chunk);

 private:
  [[nodiscard]] bool encodes() const { return !codec_->is_plain() || draft_.form.compresses; }
  [[nodiscard]] bool stages_all() const {
    return encodes() || draft_.form.way != Offer::Way::kRead;
  }
  [[nodiscard]] std::uint64_t most_pages() const;
  // Takes a slot if the offer has none.
  std::size_t room_in_slot();
  [[nodiscard]] std::size_t slot_capacity() const;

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
  const std::unique_ptr<const PageCodec> compressing_codec_;
  const std::function<Form()> choose_form_;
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
  bool has_form_ = false;
  std::uint64_t examined_ = 0;

  std::span<std::byte> state_;
  std::size_t state_done_ = 0;
  rdma::Registration state_registration_;  // If it can be read where it lies.
};

}  // namespace verbena::migration
