#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "memory/page_tables.hpp"
#include "memory/postcopy/fault_times.hpp"
#include "memory/postcopy/madvise_calls.hpp"
#include "memory/postcopy/urgent_lock.hpp"
#include "memory/region.hpp"
#include "memory/userfault.hpp"

namespace verbena::memory {

// Puts pages into memory that a workload is already using. A thread that touches a missing page
// waits until it has been placed. Any thread may call.
//
// A page is settled once it has been placed, found to be zeros, or emptied by the workload.
// Nothing is ever placed over a settled page, and if it is absent it reads as zeros.
class Placer {
 public:
  struct Area {
    std::uintptr_t address = 0;
    std::uint64_t pages = 0;
    std::uint64_t granule = 1;  // The pages that the kernel places as one.
    bool takes_moves = false;   // Private anonymous memory.
    bool is_shared = false;
  };
  struct Spot {
    std::uint32_t area = 0;
    PageRun pages;
    friend bool operator==(const Spot&, const Spot&) = default;
  };
  // Whether `place` may take the very pages that it is given, and leave zeros there.
  enum class Handing { kCopy, kMove };

  // Why these regions' pages could not be placed, if so. Changes nothing.
  static Expected<> check(std::span<const Region> regions, bool is_user_mode_enough);
  // It watches nothing yet. The regions outlive it.
  static Expected<std::unique_ptr<Placer>> create(std::span<const Region> regions);
  Placer(Userfault userfault, std::span<const Region> regions);
  ~Placer();

  // From now on the pages outside `settled` are missing. They must have been dropped.
  Expected<> watch(std::vector<PageSet> settled);

  // Readable when `read_events` has something to do.
  [[nodiscard]] int fd() const { return userfault_.fd(); }
  Expected<> read_events();
  // Placing may have to read events too, and then calls this.
  void listen(std::function<void()> listener);
  // The granules for which threads are waiting, oldest first.
  [[nodiscard]] std::vector<Spot> awaited() const;
  // Whether a thread has met a missing page a moment ago, so that others are likely to follow.
  [[nodiscard]] bool is_faulting() const;

  [[nodiscard]] const Area& area(std::uint32_t index) const { return areas_[index]; }
  [[nodiscard]] PageRun first_missing(const Spot& within) const;
  [[nodiscard]] std::uint64_t missing_pages() const;
  [[nodiscard]] Faults faults() const;
  // The pages that may hold the wrong bytes through what the workload did, and what that was.
  struct Damage {
    std::uint64_t pages = 0;
    const char* cause = "";
  };
  [[nodiscard]] Damage damage() const;

  // Both leave settled pages alone.
  Expected<> place(const Spot& spot, std::span<std::byte> bytes, Handing handing = Handing::kCopy);
  Expected<> place_zeros(const Spot& spot);

  // Wakes every waiting thread, and lets missing pages read as zeros. So does the destructor.
  void release();
  // Instead keeps them missing for as long as the process lives.
  void abandon() { is_abandoned_ = true; }

 private:
  struct Waiting {
    Spot spot;
    std::chrono::steady_clock::time_point since;
  };
  // Part of a granule, kept until the rest has come.
  struct Partial {
    std::vector<std::byte> bytes;
    PageSet pages;
  };

  [[nodiscard]] std::span<std::byte> addresses_of(const Spot& spot) const;
  Expected<bool> drop_strays();
  Expected<> read_events(std::vector<Spot>& absent);
  Expected<> read_events_with_advice(std::vector<Spot>& absent);
  Expected<> find_madvise_calls();
  void note_fault(std::uintptr_t address, std::vector<Spot>& absent);
  // `removes` says whether shared memory loses its data.
  void note_discard(std::uintptr_t start, std::uintptr_t end, std::optional<bool> removes);
  Expected<bool> note_existing(const Spot& spot, std::span<const std::byte> bytes);
  Expected<int> place_behind_guard(const Spot& spot, std::span<const std::byte> bytes);
  [[nodiscard]] bool is_emptied_by_guard(const Spot& spot) const;
  Expected<> fill_with_zeros(const Spot& spot);
  Expected<> place_granules(const Spot& spot, std::span<std::byte> bytes, Handing handing);
  Expected<> assemble(const Spot& spot, std::span<const std::byte> bytes);
  void tell_listener() const;
  void settle(const Spot& spot);

  Userfault userfault_;
  const std::span<const Region> regions_;
  const Expected<PageTables> tables_ = PageTables::open(PageTables::Method::kScan);
  // These three never change.
  std::vector<Area> areas_;
  std::vector<std::uint32_t> by_address_;
  bool has_shared_ = false;
  std::atomic<bool> can_move_ = true;
  std::atomic<std::chrono::steady_clock::time_point> last_fault_{};
  bool is_abandoned_ = false;

  // A discard goes ahead as soon as its event is read. So events are read under this lock, and it
  // is shared from seeing that a page is missing until it has been placed, and to wake threads.
  UrgentLock order_;
  bool is_released_ = false;  // This and the next two are guarded by its exclusive side.
  MadviseCalls calls_;
  UniqueFd spare_;  // Closed to read /proc, in case the workload has taken all others.

  mutable std::mutex mutex_;  // Guards the rest, and comes last.
  std::vector<PageSet> settled_;
  std::uint64_t missing_ = 0;
  std::vector<Waiting> waiting_;
  std::map<std::pair<std::uint32_t, std::uint64_t>, Partial> partials_;
  FaultTimes times_;
  Damage damage_;
  std::function<void()> listener_;
};

}  // namespace verbena::memory
