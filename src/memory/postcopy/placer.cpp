#include "memory/postcopy/placer.hpp"

#include <linux/userfaultfd.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <thread>

#include "base/system_error.hpp"
#include "base/try.hpp"
#include "memory/zero.hpp"

namespace verbena::memory {
namespace {

// Faults are not heard of during a copy, so it is kept short.
constexpr std::uint64_t kLongestCopy = 256 << 10;
constexpr std::uint64_t kLongestCopyAmidFaults = 16 << 10;
constexpr std::chrono::milliseconds kFaultsLinger(5);
// The kernel would have each of these put together in the engine's own memory first.
constexpr std::size_t kLargestGranule = 32 << 20;
constexpr std::size_t kEventsAtOnce = 32;
constexpr int kTriesToWatch = 8;

Expected<> check_mapping(const Region& region) {
  const auto unsupported = [&](const char* what) {
    return region.named(Expected<>(fail(ErrorCode::kUnsupported, what)));
  };
  const Mapping& mapping = region.mapping;
  const bool is_huge = mapping.granule > page_size();
  VERBENA_TRY(region.check_whole_pages());
  if (mapping.backing == Backing::kOther || (mapping.backing == Backing::kSharedFile && !is_huge)) {
    return unsupported("is not anonymous, shared or hugetlb memory of one kind; map it so");
  }
  if (mapping.granule > kLargestGranule) return unsupported("has too large pages; use 2 MiB ones");
  // Locked pages cannot be dropped. This call does nothing but fail for them.
  if (msync(region.memory.data(), region.memory.size(), MS_INVALIDATE) != 0 && errno == EBUSY) {
    return unsupported("is locked in memory; lock it only afterwards");
  }
  return {};
}

Expected<Userfault> open_userfault() {
  Expected<Userfault> userfault = Userfault::open(UFFD_FEATURE_EVENT_REMOVE);
  if (!userfault && userfault.error().code == ErrorCode::kUnsupported) {
    userfault.error().message += "; allow it in the seccomp profile";
  }
  return userfault;
}

Expected<> watch_regions(const Userfault& userfault, std::span<const Region> regions) {
  for (const Region& region : regions) {
    if (region.grid.size == 0) continue;
    VERBENA_TRY(region.named(userfault.watch(region.memory, UFFDIO_REGISTER_MODE_MISSING)));
  }
  return {};
}

void unwatch_regions(const Userfault& userfault, std::span<const Region> regions) {
  for (const Region& region : regions) {
    if (region.grid.size != 0) userfault.unwatch(region.memory);
  }
}

// Returns how many it has read.
Expected<std::size_t> read_messages(int fd, std::span<uffd_msg> messages) {
  const ssize_t size = read(fd, messages.data(), messages.size_bytes());
  if (size >= 0) return size / sizeof(uffd_msg);
  if (errno == EAGAIN) return 0;
  return fail(ErrorCode::kSystem, "cannot read page faults: " + error_text());
}

}  // namespace

Expected<> Placer::check(std::span<const Region> regions, bool is_user_mode_enough) {
  for (const Region& region : regions) {
    if (region.grid.size != 0) VERBENA_TRY(check_mapping(region));
  }
  const Userfault trial = VERBENA_TRY(open_userfault());
  const Expected<> watched = watch_regions(trial, regions);
  unwatch_regions(trial, regions);
  VERBENA_TRY(watched);
  if (trial.sees_kernel_faults() || is_user_mode_enough) return {};
  return fail(ErrorCode::kUnsupported,
              "without privilege, a system call that touches a missing page would fail; grant "
              "access to /dev/userfaultfd, or set Destination::touches_only_in_user_mode");
}

Expected<std::unique_ptr<Placer>> Placer::create(std::span<const Region> regions) {
  auto placer = std::make_unique<Placer>(VERBENA_TRY(open_userfault()), regions);
  if (!placer->tables_ && placer->tables_.error().code == ErrorCode::kSystem) {
    return tl::unexpected(placer->tables_.error());
  }
  placer->spare_.reset(eventfd(0, EFD_CLOEXEC));
  if (!placer->spare_) return fail(ErrorCode::kSystem, "cannot create an eventfd: " + error_text());
  return placer;
}

Placer::Placer(Userfault userfault, std::span<const Region> regions)
    : userfault_(std::move(userfault)), regions_(regions) {
  for (const Region& region : regions) {
    if (region.grid.size != 0) by_address_.push_back(static_cast<std::uint32_t>(areas_.size()));
    const Area& area = areas_.emplace_back(
        Area{reinterpret_cast<std::uintptr_t>(region.memory.data()), region.grid.all().count,
             region.granule_pages(), region.mapping.backing == Backing::kAnonymous,
             region.mapping.is_shared()});
    has_shared_ |= area.is_shared;
    settled_.emplace_back(area.pages);
    missing_ += area.pages;
  }
  std::ranges::sort(by_address_, {}, [this](std::uint32_t index) { return areas_[index].address; });
}

Expected<> Placer::watch(std::vector<PageSet> settled) {
  const std::scoped_lock exclusive(order_);
  if (is_released_) return {};
  {
    const std::scoped_lock lock(mutex_);
    settled_ = std::move(settled);
    missing_ = 0;
    for (const std::uint32_t index : by_address_) {
      missing_ += areas_[index].pages - settled_[index].count();
    }
  }
  last_fault_ = std::chrono::steady_clock::now();
  for (int tries = 0; tries < kTriesToWatch; ++tries) {
    VERBENA_TRY(watch_regions(userfault_, regions_));
    if (!VERBENA_TRY(drop_strays())) return {};
  }
  return fail(ErrorCode::kInvalidArgument,
              "a thread keeps touching the regions before their state is loaded, which in "
              "postcopy creates pages of zeros; leave them alone until then");
}

// A touch between the drop and the watch, as by a profiler's handler, has put zeros in the place of
// a missing page. True if there were any; the regions are then not watched.
Expected<bool> Placer::drop_strays() {
  if (!tables_ || !tables_->can_scan())
    return false;  // It would take too long; see `note_existing`.
  std::vector<Spot> strays;
  for (const std::uint32_t index : by_address_) {
    const Region& region = regions_[index];
    const std::scoped_lock lock(mutex_);
    const PageSet& settled = settled_[index];
    PageRun hull = settled.first_gap(region.grid.all());
    if (hull.empty()) continue;
    settled.for_each_gap(PageRun::between(hull.end(), areas_[index].pages),
                         [&](PageRun gap) { hull = PageRun::between(hull.first, gap.end()); });
    VERBENA_TRY(tables_->classify(region.bytes_of(hull), [&](auto bytes, PageTables::State state) {
      if (state == PageTables::State::kAbsent) return;
      const PageRun present{(bytes.data() - region.memory.data()) / page_size(),
                            bytes.size() / page_size()};
      settled.for_each_gap(present, [&](PageRun gap) { strays.push_back({index, gap}); });
    }));
  }
  if (strays.empty()) return false;
  unwatch_regions(userfault_, regions_);
  for (const Spot& spot : strays) VERBENA_TRY(regions_[spot.area].drop(spot.pages));
  return true;
}

Placer::~Placer() {
  if (is_abandoned_) {
    userfault_.keep_open();
  } else {
    release();
  }
}

// Closing the descriptor would not do: a forked child may hold a copy.
void Placer::release() {
  const std::scoped_lock exclusive(order_);
  is_released_ = true;
  unwatch_regions(userfault_, regions_);
}

std::span<std::byte> Placer::addresses_of(const Spot& spot) const {
  return {reinterpret_cast<std::byte*>(areas_[spot.area].address + spot.pages.first * page_size()),
          spot.pages.count * page_size()};
}

Expected<> Placer::read_events() {
  std::vector<Spot> absent;
  Expected<> outcome = has_shared_ ? read_events_with_advice(absent) : read_events(absent);
  for (const Spot& spot : absent) {
    const Expected<> filled = fill_with_zeros(spot);
    if (outcome) outcome = filled;
  }
  return outcome;
}

Expected<> Placer::read_events(std::vector<Spot>& absent) {
  std::array<uffd_msg, kEventsAtOnce> events;
  const std::scoped_lock exclusive(order_);
  for (const uffd_msg& event : std::span(events).first(VERBENA_TRY(read_messages(fd(), events)))) {
    if (event.event == UFFD_EVENT_PAGEFAULT) note_fault(event.arg.pagefault.address, absent);
    if (event.event == UFFD_EVENT_REMOVE) {
      note_discard(event.arg.remove.start, event.arg.remove.end, true);
    }
  }
  return {};
}

// Reading a discard lets its caller go, so its advice must be found first. The kernel hands out
// faults before discards, and the oldest discard first. So the message that is read here is one
// that was waiting before the search began.
Expected<> Placer::read_events_with_advice(std::vector<Spot>& absent) {
  const std::scoped_lock exclusive(order_);
  pollfd waiting{.fd = fd(), .events = POLLIN};
  for (std::size_t count = 0; poll(&waiting, 1, 0) == 1; ++count) {
    if (count == kEventsAtOnce) return {};
    if (userfault_.is_discard_pending()) VERBENA_TRY(find_madvise_calls());
    uffd_msg event{};
    if (VERBENA_TRY(read_messages(fd(), {&event, 1})) == 0) continue;
    if (event.event == UFFD_EVENT_PAGEFAULT) note_fault(event.arg.pagefault.address, absent);
    if (event.event != UFFD_EVENT_REMOVE) continue;
    const std::uintptr_t start = event.arg.remove.start;
    const std::uintptr_t end = event.arg.remove.end;
    note_discard(start, end, calls_.take(start, end));
  }
  calls_.forget();
  return {};
}

Expected<> Placer::find_madvise_calls() {
  spare_.reset();
  Expected<> outcome = calls_.find();
  spare_.reset(eventfd(0, EFD_CLOEXEC));
  return outcome;
}

void Placer::note_fault(std::uintptr_t address, std::vector<Spot>& absent) {
  const auto above = std::ranges::upper_bound(
      by_address_, address, {}, [this](std::uint32_t index) { return areas_[index].address; });
  const std::uint32_t index = *std::prev(above);
  const Area& area = areas_[index];
  const std::uint64_t page = (address - area.address) / page_size();
  const Spot spot{index, PageRun{page, 1}.widened(area.granule)};
  const std::scoped_lock lock(mutex_);
  if (settled_[index].contains(spot.pages)) {
    absent.push_back(spot);
  } else {
    last_fault_ = std::chrono::steady_clock::now();
    waiting_.push_back({spot, last_fault_});
  }
}

void Placer::note_discard(std::uintptr_t start, std::uintptr_t end, std::optional<bool> removes) {
  for (const std::uint32_t index : by_address_) {
    const Area& area = areas_[index];
    if (end <= area.address) break;
    const std::uint64_t unit = area.granule * page_size();
    const std::uint64_t first = (std::max(start, area.address) - area.address + unit - 1) / unit;
    const Spot spot{
        index, PageRun::between(first * area.granule, (end - area.address) / unit * area.granule)
                   .within({0, area.pages})};
    if (spot.pages.empty()) continue;
    if (area.is_shared && !removes) {
      // The data is kept, since that can be undone.
      const std::scoped_lock lock(mutex_);
      settled_[index].for_each_gap(spot.pages, [this](PageRun gap) {
        damage_ = {damage_.pages + gap.count,
                   "were discarded before they arrived, and /proc/self/task did not show whether "
                   "by MADV_REMOVE, so they have their old bytes; call madvise directly, in a "
                   "process that is dumpable"};
      });
    }
    if (area.is_shared && removes != true) continue;
    settle(spot);
    userfault_.wake(addresses_of(spot));
  }
}

// If it is there by now, or a discard is pending, the thread only has to try again.
Expected<> Placer::fill_with_zeros(const Spot& spot) {
  const std::span<std::byte> target = addresses_of(spot);
  std::vector<std::byte> zeros(spot.pages.count > 1 ? target.size() : 0);
  const std::shared_lock shared(order_);
  const int error =
      (zeros.empty() ? userfault_.zero(target) : userfault_.copy(target, zeros)).error;
  if (error != 0) userfault_.wake(target);
  if (error == 0 || error == EEXIST || error == EAGAIN) return {};
  return fail(ErrorCode::kSystem, "cannot give the workload a page: " + error_text(error));
}

Expected<> Placer::place(const Spot& spot, std::span<std::byte> bytes, Handing handing) {
  const std::uint64_t granule = areas_[spot.area].granule;
  for (PageRun rest = spot.pages; !rest.empty();) {
    const std::uint64_t into = rest.first % granule;
    const bool is_whole = into == 0 && rest.count >= granule;
    const std::uint64_t count =
        is_whole ? rest.count - rest.count % granule : std::min(rest.count, granule - into);
    const Spot part{spot.area, {rest.first, count}};
    const std::span<std::byte> front = bytes.first(count * page_size());
    VERBENA_TRY(is_whole ? place_granules(part, front, handing) : assemble(part, front));
    bytes = bytes.subspan(front.size());
    rest = PageRun::between(part.pages.end(), rest.end());
  }
  return {};
}

Expected<> Placer::place_granules(const Spot& spot, std::span<std::byte> bytes, Handing handing) {
  const Area& area = areas_[spot.area];
  bool moves = handing == Handing::kMove && area.takes_moves && can_move_;
  std::uint64_t longest =
      std::max(area.granule, (is_faulting() ? kLongestCopyAmidFaults : kLongestCopy) / page_size());
  for (PageRun rest = spot.pages; !rest.empty();) {
    std::shared_lock shared(order_);
    PageRun run = first_missing({spot.area, rest});
    if (run.empty()) break;
    moves = moves && run == spot.pages;  // Moving part of a huge page would split it.
    if (!moves) run.count = std::min(run.count, longest);
    const std::span<std::byte> target = addresses_of({spot.area, run});
    const std::span<std::byte> source =
        bytes.subspan((run.first - spot.pages.first) * page_size(), target.size());
    Userfault::Filled filled =
        moves ? userfault_.move(target, source) : userfault_.copy(target, source);
    run.count = filled.bytes / page_size();
    if (!run.empty()) settle({spot.area, run});
    shared.unlock();
    if (filled.error == EEXIST && run.empty()) {
      const Spot existing{spot.area, {run.first, area.granule}};
      if (VERBENA_TRY(note_existing(existing, source.first(area.granule * page_size())))) {
        run = existing.pages;
      } else {
        filled.error = EAGAIN;
      }
    }

    rest = PageRun::between(run.end(), rest.end());
    if (filled.error == EAGAIN && filled.bytes == 0) {  // A discard waits to be heard of.
      VERBENA_TRY(read_events());
      tell_listener();
      std::this_thread::yield();
    } else if (filled.error == ENOENT && !moves && longest > area.granule) {
      longest = area.granule;  // One call cannot cross from one mapping into the next.
    } else if (filled.error != 0 && filled.error != EAGAIN && filled.error != EEXIST) {
      if (!moves) {
        return fail(ErrorCode::kSystem, "cannot place a page: " + error_text(filled.error));
      }
      can_move_ = moves = false;
    }
  }
  return {};
}

// Shared memory keeps its data behind a guard, so the page goes in through a second mapping.
// Returns zero, EEXIST if the file has the page already, or EAGAIN if a discard must be heard of
// first.
Expected<int> Placer::place_behind_guard(const Spot& spot, std::span<const std::byte> bytes) {
  void* const address = mremap(addresses_of(spot).data(), 0, bytes.size(), MREMAP_MAYMOVE);
  if (address == MAP_FAILED) {
    if (!is_shortage(errno)) return EEXIST;  // It is hugetlb memory, which has no guards.
    return fail(ErrorCode::kSystem, "cannot place a page: " + error_text());
  }
  const std::span alias(static_cast<std::byte*>(address), bytes.size());
  const Expected<> watched = userfault_.watch(alias, UFFDIO_REGISTER_MODE_MISSING);
  const int error = watched ? userfault_.copy(alias, bytes).error : 0;
  munmap(address, alias.size());
  VERBENA_TRY(watched);
  if (error == 0 || error == EEXIST || error == EAGAIN) return error;
  return fail(ErrorCode::kSystem, "cannot place a page: " + error_text(error));
}

// In private memory a guard empties its page. The guard may have been removed again by now.
bool Placer::is_emptied_by_guard(const Spot& spot) const {
  if (!tables_) return false;
  bool is_empty = tables_->is_guard(addresses_of(spot).data());
  std::ignore = tables_->classify(addresses_of(spot), [&](auto, PageTables::State state) {
    is_empty |= state == PageTables::State::kAbsent;
  });
  return is_empty;
}

// Usually another thread has just placed it, and the lock waits for that thread to say so. If not,
// a guard is in the way, or the page came into being without a fault that we saw. False if it
// must be tried again.
Expected<bool> Placer::note_existing(const Spot& spot, std::span<const std::byte> bytes) {
  const std::scoped_lock exclusive(order_);
  if (first_missing(spot).empty()) return true;
  bool is_right = is_zero(bytes);
  if (!is_right && areas_[spot.area].is_shared) {
    const int error = VERBENA_TRY(place_behind_guard(spot, bytes));
    if (error == EAGAIN) return false;
    is_right = error == 0;
  } else if (!is_right) {
    is_right = is_emptied_by_guard(spot);
  }
  if (!is_right) {
    const std::scoped_lock lock(mutex_);
    damage_ = {damage_.pages + spot.pages.count,
               "were touched before they arrived, through another mapping or before the state was "
               "loaded, and were created as zeros; touch them only through the region"};
  }
  settle(spot);
  userfault_.wake(addresses_of(spot));
  return true;
}

// Empty `bytes` are zeros.
Expected<> Placer::assemble(const Spot& spot, std::span<const std::byte> bytes) {
  const std::uint64_t granule = areas_[spot.area].granule;
  const std::uint64_t into = spot.pages.first % granule;
  const Spot whole{spot.area, {spot.pages.first - into, granule}};
  std::unique_lock lock(mutex_);
  if (settled_[spot.area].contains(whole.pages)) return {};
  const auto [entry, is_new] = partials_.try_emplace({whole.area, whole.pages.first});
  Partial& partial = entry->second;
  if (is_new) partial = {std::vector<std::byte>(granule * page_size()), PageSet(granule)};
  std::ranges::copy(bytes, partial.bytes.data() + into * page_size());
  partial.pages.add({into, spot.pages.count});
  if (!partial.pages.contains({0, granule})) return {};
  auto complete = partials_.extract(entry);
  lock.unlock();
  return place_granules(whole, complete.mapped().bytes, Handing::kCopy);
}

Expected<> Placer::place_zeros(const Spot& spot) {
  const std::uint64_t granule = areas_[spot.area].granule;
  const std::uint64_t first =
      std::min((spot.pages.first + granule - 1) / granule * granule, spot.pages.end());
  const std::uint64_t end = std::max(first, spot.pages.end() / granule * granule);
  for (const PageRun edge :
       {PageRun::between(spot.pages.first, first), PageRun::between(end, spot.pages.end())}) {
    if (!edge.empty()) VERBENA_TRY(assemble({spot.area, edge}, {}));
  }
  if (first == end) return {};
  const Spot whole{spot.area, PageRun::between(first, end)};
  const std::shared_lock shared(order_);
  settle(whole);
  userfault_.wake(addresses_of(whole));
  return {};
}

void Placer::settle(const Spot& spot) {
  const auto now = std::chrono::steady_clock::now();
  const std::scoped_lock lock(mutex_);
  PageSet& settled = settled_[spot.area];
  settled.for_each_gap(spot.pages, [this](PageRun gap) { missing_ -= gap.count; });
  settled.add(spot.pages);
  partials_.erase(partials_.lower_bound({spot.area, spot.pages.first}),
                  partials_.lower_bound({spot.area, spot.pages.end()}));
  std::erase_if(waiting_, [&](const Waiting& waiting) {
    if (waiting.spot.area != spot.area || !settled.contains(waiting.spot.pages)) return false;
    times_.add(now - std::min(now, waiting.since));
    return true;
  });
}

void Placer::listen(std::function<void()> listener) {
  const std::scoped_lock lock(mutex_);
  listener_ = std::move(listener);
}

void Placer::tell_listener() const {
  const std::scoped_lock lock(mutex_);
  if (listener_) listener_();
}

std::vector<Placer::Spot> Placer::awaited() const {
  const std::scoped_lock lock(mutex_);
  std::vector<Spot> spots(waiting_.size());
  std::ranges::transform(waiting_, spots.begin(), &Waiting::spot);
  return spots;
}

bool Placer::is_faulting() const {
  return std::chrono::steady_clock::now() - last_fault_.load() < kFaultsLinger;
}

PageRun Placer::first_missing(const Spot& within) const {
  const std::scoped_lock lock(mutex_);
  return settled_[within.area].first_gap(within.pages);
}

std::uint64_t Placer::missing_pages() const {
  const std::scoped_lock lock(mutex_);
  return missing_;
}

Placer::Damage Placer::damage() const {
  const std::scoped_lock lock(mutex_);
  return damage_;
}

Faults Placer::faults() const {
  const std::scoped_lock lock(mutex_);
  return times_.summary();
}

}  // namespace verbena::memory
