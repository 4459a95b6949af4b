#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "memory/holes.hpp"
#include "memory/region.hpp"
#include "memory/tracking/checksums.hpp"
#include "memory/tracking/protection.hpp"
#include "memory/zero_scanner.hpp"
#include "verbena/source.hpp"

namespace verbena::memory {

// Knows which pages of the source must be sent (again), and which of them are holes.
//
// A page is watched again before it is reported, so a copy made after the report is either current
// or reported once more. A page outside `data` must be sent as zeros without being read: were it
// filled and discarded between two looks, nothing would show it. One thread uses a tracker.
//
// Some writes cannot be watched, such as those through a pin. A page that is at risk of them is
// sent from a copy whose checksum is kept, and is compared with that in the pause.
class Tracker {
 public:
  // The source and the regions outlive the tracker.
  static Expected<Tracker> create(const Source& source, std::span<const Region> regions,
                                  Tracking wanted);

  // "asynchronous", "synchronous", "bitmap" or "none".
  [[nodiscard]] std::string_view name() const;
  [[nodiscard]] bool expects_writes() const { return tracking_ != Tracking::kNone; }
  [[nodiscard]] bool uses_protection() const { return protection_ != nullptr; }
  [[nodiscard]] const SafeReader& reader() const { return *reader_; }

  // The caller removes the pages that it has sent. At first all are dirty.
  [[nodiscard]] PageSet& dirty(std::size_t region) { return pages_[region].dirty; }
  [[nodiscard]] std::uint64_t dirty_pages() const;
  [[nodiscard]] const PageSet& data(std::size_t region) const { return pages_[region].data; }

  // Puts this memory at risk, or else all regions. True if that adds a page. Pages that were sent
  // earlier stay trusted, so call it between `collect` and the copies that follow.
  bool distrust(std::optional<std::span<const std::byte>> memory);
  [[nodiscard]] const PageSet& at_risk(std::size_t region) const { return pages_[region].at_risk; }
  // The caller sends the pages at risk through this.
  [[nodiscard]] Checksums& checksums() { return checksums_; }
  [[nodiscard]] const Verification& verified() const { return verified_; }

  // Adds the pages that changed since the last call. The first call starts the watch.
  Expected<> collect();
  // The same for a paused workload, in parts, so that one can travel while the next is scanned:
  // `begin_last`, then `collect_last` for every page. Nothing is watched afterwards.
  [[nodiscard]] bool needs_last_scan() const;
  Expected<> begin_last();
  Expected<> collect_last(std::size_t region, PageRun part);

 private:
  struct Pages {
    PageSet dirty;
    PageSet data;
    PageSet at_risk;
    PageSet discarded;  // Ever announced; the discard may have come at any time since.
    void mark_empty(PageRun pages);
  };

  Tracker(const Source& source, std::span<const Region> regions,
          std::unique_ptr<SafeReader> reader);
  Expected<> choose_tracking(Tracking wanted);
  Expected<> take_reports();
  Expected<> take_bitmap(std::size_t index);
  void take_discards();
  Expected<> examine(std::size_t index, PageRun part, Protection::Rearm rearm);
  Expected<> examine_anonymous(std::size_t index, PageRun part, Protection::Rearm rearm);
  void look_for_holes(std::size_t index, PageRun span);
  void for_each_zero_run(std::size_t index, PageRun pages, const std::function<void(PageRun)>& zero,
                         const std::function<void(PageRun)>& other);
  void recheck_discards(std::size_t index, PageRun part);
  Expected<> verify(std::size_t index, PageRun part);

  const Source& source_;
  std::span<const Region> regions_;
  std::vector<Pages> pages_;
  Tracking tracking_ = Tracking::kNone;
  std::unique_ptr<Protection> protection_;
  HoleFinder holes_;
  std::unique_ptr<SafeReader> reader_;
  ZeroScanner zeros_{*reader_};
  Checksums checksums_{*reader_, regions_};
  Verification verified_;
  bool has_collected_ = false;
  bool has_paused_ = false;
  std::vector<std::uint64_t> bitmap_;
};

}  // namespace verbena::memory
