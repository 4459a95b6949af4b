#include "migration/switchover.hpp"

#include "base/try.hpp"

namespace verbena::migration {

using memory::PageRun;

Switchover::Switchover(Session& session, Outflow& outflow, memory::Tracker& tracker,
                       std::span<const memory::Region> regions)
    : session_(session), outflow_(outflow), tracker_(tracker), regions_(regions) {
  for (const memory::Region& region : regions) declared_.emplace_back(region.grid.all().count);
}

Result<> Switchover::before_pause() {
  VERBENA_TRY(declare_stale());
  session_.send(Switch{});
  std::optional<Message> answer;
  while (!answer) answer = VERBENA_TRY(outflow_.step(Time::max()));
  if (std::holds_alternative<Switched>(*answer)) return {};
  return tl::unexpected(session_.error_for(*answer));
}

Result<> Switchover::during_pause() {
  session_.send(Round{.is_paused = true});
  if (!tracker_.expects_writes()) return {};
  VERBENA_TRY(tracker_.begin_last());
  for (std::uint32_t region = 0; region < regions_.size(); ++region) {
    VERBENA_TRY(tracker_.collect_last(region, regions_[region].grid.all()));
  }
  return declare_stale();
}

// A hugetlb page is dropped whole, and so is owed whole.
Result<> Switchover::declare_stale() {
  Stale stale;
  Result<> outcome;
  for (std::uint32_t region = 0; region < regions_.size(); ++region) {
    memory::PageSet& dirty = tracker_.dirty(region);
    dirty.for_each_run(regions_[region].grid.all(), [&](PageRun run) {
      declared_[region].for_each_gap(run.widened(regions_[region].granule_pages()),
                                     [&](PageRun gap) {
                                       dirty.add(gap);
                                       declared_[region].add(gap);
                                       stale.places.push_back({region, gap});
                                       if (stale.places.size() < kMaxPlaces) return;
                                       if (outcome) outcome = outflow_.send(stale);
                                       stale.places.clear();
                                     });
    });
  }
  return outcome && !stale.places.empty() ? outflow_.send(stale) : outcome;
}

}  // namespace verbena::migration
