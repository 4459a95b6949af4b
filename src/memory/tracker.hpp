#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "memory/holes.hpp"
#include "memory/protection.hpp"
#include "memory/region.hpp"
#include "verbena/source.hpp"

namespace verbena::memory {

// Knows which pages of the source must be sent (again), and which of them are holes.
//
// A page is watched again before it is reported, so a copy made after the report is either current
// or reported once more. A page outside `data` must be sent as zeros without being read: were it
// filled and discarded between two looks, nothing would show it. One thread uses a tracker.
class Tracker {
 public:
  // The source and the regions outlive the tracker.
  static Result<Tracker> create(const Source& source, std::span<const Region> regions,
                                Tracking wanted);

  // "asynchronous", "synchronous", "bitmap" or "none".
  [[nodiscard]] std::string_view name() const;
  [[nodiscard]] bool expects_writes() const { return tracking_ != Tracking::kNone; }

  // The caller removes the pages that it has sent. At first all are dirty.
  [[nodiscard]] PageSet& dirty(std::size_t region) { return pages_[region].dirty; }
  [[nodiscard]] std::uint64_t dirty_pages() const;
  [[nodiscard]] const PageSet& data(std::size_t region) const { return pages_[region].data; }

  // Adds the pages that changed since the last call. The first call starts the watch.
  Result<> collect();
  // The same for a paused workload, in parts, so that one can travel while the next is scanned:
  // `begin_last`, then `collect_last` for every page. Nothing is watched afterwards.
  Result<> begin_last();
  Result<> collect_last(std::size_t region, PageRun part) {
    return examine(region, part, Protection::Rearm::kNo);
  }

 private:
  struct Pages {
    PageSet dirty;
    PageSet data;
    void mark_empty(PageRun pages);
  };

  Tracker(const Source& source, std::span<const Region> regions);
  Result<> choose_tracking(Tracking wanted);
  Result<> take_reports();
  Result<> take_bitmap(std::size_t index);
  void take_discards();
  Result<> examine(std::size_t index, PageRun part, Protection::Rearm rearm);
  void look_for_holes(std::size_t index, PageRun span);

  const Source& source_;
  std::span<const Region> regions_;
  std::vector<Pages> pages_;
  Tracking tracking_ = Tracking::kNone;
  std::unique_ptr<Protection> protection_;
  HoleFinder holes_;
  std::vector<std::uint64_t> bitmap_;
};

}  // namespace verbena::memory
