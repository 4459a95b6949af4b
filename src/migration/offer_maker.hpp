#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "account/meter.hpp"
#include "memory/region.hpp"
#include "memory/tracker.hpp"
#include "migration/messages.hpp"
#include "rdma/chunks.hpp"

namespace verbena::migration {

// Turns dirty pages into offers: leaves out zeros, makes the rest readable, and holds what an offer
// needs until it is acknowledged. Pages are offered where they lie if that is safe, and are
// otherwise copied to a small staging area. The migrating thread uses it.
class OfferMaker {
 public:
  OfferMaker(const rdma::Domain& domain, std::span<const memory::Region> regions,
             std::uint64_t max_bandwidth);

  // Call it once writes are watched: a page discarded before that would be pinned and stale.
  Result<> prepare(bool pin_all);
  // From now on, pages may have been discarded since they were registered.
  void end_first_round() { is_first_round_ = false; }

  // Whether a new offer may be begun.
  [[nodiscard]] bool has_room() const;
  // Takes pages from the front of `dirty` until the offer is full. Those outside `data` are holes.
  Result<> add(std::uint32_t region, memory::PageRun& dirty, const memory::PageSet& data);
  [[nodiscard]] bool is_empty() const { return offer_.extents.empty(); }
  [[nodiscard]] bool is_full() const;
  [[nodiscard]] std::uint64_t payload() const { return payload_; }
  Offer take();

  Result<Tally> acknowledge(std::uint64_t number);
  [[nodiscard]] bool is_idle() const { return in_flight_.empty(); }
  [[nodiscard]] std::size_t in_flight() const { return in_flight_.size(); }
  // The link has broken: makes dirty again what was not acknowledged, and returns its payload.
  std::uint64_t take_back(memory::Tracker& tracker) const;

  // For memory that no longer changes: the pages that are registered along with `page`, and where
  // they can be read, if the device takes them.
  [[nodiscard]] memory::PageRun chunk_around(std::uint32_t region, std::uint64_t page) const;
  std::optional<Extent> key_for(std::uint32_t region, memory::PageRun chunk);

 private:
  struct InFlight {
    Offer offer;
    std::span<std::byte> slot;
  };

  // These return how many pages they took.
  Result<std::uint64_t> add_data(std::uint32_t region, memory::PageRun pages,
                                 const memory::PageSet& data);
  Result<std::uint64_t> add_staged(std::uint32_t region, memory::PageRun pages);
  std::uint64_t add_readable(std::uint32_t region, memory::PageRun pages,
                             std::span<const std::byte> bytes, std::uint32_t key);
  void append(const Extent& extent);
  Result<> create_staging();

  const rdma::Domain& domain_;
  const std::span<const memory::Region> regions_;
  const std::uint64_t largest_payload_;
  std::deque<rdma::Chunks> chunks_;  // One for each region.
  bool pin_all_ = false;
  bool is_first_round_ = true;

  std::optional<rdma::Buffer> staging_;
  std::vector<std::span<std::byte>> free_slots_;

  Offer offer_;  // Being made; it has at most one slot.
  std::uint64_t payload_ = 0;
  std::uint64_t examined_ = 0;
  std::span<std::byte> slot_;
  std::size_t slot_used_ = 0;

  std::map<std::uint64_t, InFlight> in_flight_;
};

}  // namespace verbena::migration
