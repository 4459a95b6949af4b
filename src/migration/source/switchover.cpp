#include "migration/source/switchover.hpp"

#include "base/try.hpp"

namespace verbena::migration {
namespace {

using memory::PageRun;

// A huge page's worth of memory is busy if one page in this many is dirty.
constexpr std::uint64_t kBusyShare = 32;
// But no more than this many pages are owed in vain for each that is dirty.
constexpr std::uint64_t kMostAddedForEach = 8;
// Scanning this much costs about as much as a call that would leave it out.
constexpr std::uint64_t kWorthSkipping = 1 << 20;

}  // namespace

Switchover::Switchover(session::ConnectionGroup& connections, PrecopySender& precopy_sender,
                       memory::Tracker& tracker, std::span<const memory::Region> regions)
    : connections_(connections),
      precopy_sender_(precopy_sender),
      tracker_(tracker),
      regions_(regions) {
  for (const memory::Region& region : regions) declared_.emplace_back(region.grid.all().count);
}

// The rest of a busy block is likely to be written before the pause, where finding and dropping
// such pages one by one has taken 30 ms. Owing the block whole keeps that out of the pause, lets
// one call drop it, and lets it arrive as a huge page again.
void Switchover::owe_busy_blocks(std::uint32_t region) {
  memory::PageSet& dirty = tracker_.dirty(region);
  const PageRun all = regions_[region].grid.all();
  const std::uint64_t block_pages = memory::kHugePage / memory::page_size();
  std::vector<std::pair<std::uint64_t, PageRun>> busy;  // Each with the pages that it would add.
  for (std::uint64_t page = dirty.first_member(all); page < all.end();) {
    const PageRun block = PageRun{page, 1}.widened(block_pages).within(all);
    std::uint64_t count = 0;
    dirty.for_each_run(block, [&](PageRun run) { count += run.count; });
    if (count > 1 && count >= block_pages / kBusyShare)
      busy.emplace_back(block.count - count, block);
    page = dirty.first_member(PageRun::between(block.end(), all.end()));
  }
  std::ranges::sort(busy, {}, [](const auto& it) { return it.first; });
  std::uint64_t allowance = kMostAddedForEach * dirty.count();
  for (const auto& [added, block] : busy) {
    if (added > allowance) return;
    allowance -= added;
    dirty.add(block);
  }
}

Expected<> Switchover::before_pause() {
  for (std::uint32_t region = 0; region < regions_.size(); ++region) owe_busy_blocks(region);
  VERBENA_TRY(declare_stale());
  connections_.send(encode(Switch{}));
  std::optional<Message> answer;
  while (!answer) answer = VERBENA_TRY(precopy_sender_.step(Time::max()));
  if (std::holds_alternative<Switched>(*answer)) return {};
  return out_of_turn();
}

Expected<> Switchover::during_pause() {
  connections_.send(encode(Round{.is_paused = true}));
  if (!tracker_.needs_last_scan()) return {};
  VERBENA_TRY(tracker_.begin_last());
  for (std::uint32_t region = 0; region < regions_.size(); ++region) {
    VERBENA_TRY(collect_last(region));
  }
  return declare_stale();
}

// Data that is owed already will be read as it is then, so its changes need not be looked for.
// Outside anonymous memory a new hole must be found all the same, since reading would allocate it.
Expected<> Switchover::collect_last(std::uint32_t region) {
  const PageRun all = regions_[region].grid.all();
  if (regions_[region].mapping.backing != memory::Backing::kAnonymous) {
    return tracker_.collect_last(region, all);
  }
  std::vector<PageRun> parts{all};
  declared_[region].for_each_run(all, [&](PageRun owed) {
    tracker_.data(region).for_each_run(owed, [&](PageRun known) {
      if (known.count * memory::page_size() < kWorthSkipping) return;
      parts.back() = PageRun::between(parts.back().first, known.first);
      parts.push_back(PageRun::between(known.end(), all.end()));
    });
  });
  for (const PageRun part : parts) VERBENA_TRY(tracker_.collect_last(region, part));
  return {};
}

// A hugetlb page is dropped whole, and so is owed whole.
Expected<> Switchover::declare_stale() {
  Stale stale;
  Expected<> outcome;
  for (std::uint32_t region = 0; region < regions_.size(); ++region) {
    memory::PageSet& dirty = tracker_.dirty(region);
    dirty.for_each_run(regions_[region].grid.all(), [&](PageRun run) {
      declared_[region].for_each_gap(run.widened(regions_[region].granule_pages()),
                                     [&](PageRun gap) {
                                       dirty.add(gap);
                                       declared_[region].add(gap);
                                       stale.ranges.push_back({region, gap});
                                       if (stale.ranges.size() < kMaxRanges) return;
                                       if (outcome) outcome = precopy_sender_.send(stale);
                                       stale.ranges.clear();
                                     });
    });
  }
  return outcome && !stale.ranges.empty() ? precopy_sender_.send(stale) : outcome;
}

}  // namespace verbena::migration
