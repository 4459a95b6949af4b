#include "memory/tracker.hpp"

#include <bit>

#include "base/try.hpp"
#include "memory/file.hpp"

namespace verbena::memory {
namespace {

using State = PageTables::State;

// Runs this close are looked at together: a system call costs more than the pages between them.
constexpr std::uint64_t kNearbyPages = 64;

void join(std::vector<PageRun>& spans, PageRun run) {
  if (!spans.empty() && run.first >= spans.back().end() &&
      run.first <= spans.back().end() + kNearbyPages) {
    spans.back() = PageRun::between(spans.back().first, run.end());
  } else {
    spans.push_back(run);
  }
}

}  // namespace

Tracker::Tracker(const Source& source, std::span<const Region> regions)
    : source_(source), regions_(regions) {
  for (const Region& region : regions) {
    const PageRun all = region.grid.all();
    pages_.push_back({PageSet(all.count), PageSet(all.count)});
    pages_.back().dirty.add(all);
  }
}

Result<Tracker> Tracker::create(const Source& source, std::span<const Region> regions,
                                Tracking wanted) {
  Tracker tracker(source, regions);
  VERBENA_TRY(tracker.choose_tracking(wanted));
  return tracker;
}

Result<> Tracker::choose_tracking(Tracking wanted) {
  if (wanted == Tracking::kNone || std::ranges::all_of(regions_, &Region::is_file)) {
    return {};
  }
  const auto allows = [&](Tracking way) { return wanted == way || wanted == Tracking::kAuto; };
  std::string obstacle = "Source::collect_dirty is not set";
  for (const auto& [way, kind] :
       {std::pair{Tracking::kAsynchronous, Protection::Kind::kAsynchronous},
        {Tracking::kSynchronous, Protection::Kind::kSynchronous}}) {
    if (!allows(way)) continue;
    auto protection = Protection::create(kind, regions_, !source_.writes_only_in_user_mode);
    if (protection) {
      protection_ = std::move(*protection);
      tracking_ = way;
      return {};
    }
    obstacle = protection.error().message;
  }
  if (!allows(Tracking::kBitmap) || !source_.collect_dirty) {
    return fail(ErrorCode::kUnsupported,
                "cannot track writes: " + obstacle + "; supply a bitmap of dirty pages");
  }
  tracking_ = Tracking::kBitmap;
  return {};
}

std::string_view Tracker::name() const {
  switch (tracking_) {
    case Tracking::kAsynchronous:
      return "asynchronous";
    case Tracking::kSynchronous:
      return "synchronous";
    case Tracking::kBitmap:
      return "bitmap";
    default:
      return "none";
  }
}

std::uint64_t Tracker::dirty_pages() const {
  std::uint64_t count = 0;
  for (const Pages& pages : pages_) count += pages.dirty.count();
  return count;
}

Result<> Tracker::collect() {
  VERBENA_TRY(take_reports());
  for (std::size_t index = 0; index < regions_.size(); ++index) {
    VERBENA_TRY(examine(index, regions_[index].grid.all(), Protection::Rearm::kYes));
  }
  return {};
}

Result<> Tracker::begin_last() {
  // What cannot be protected may have changed. Sending it in every round would gain nothing.
  for (std::size_t index = 0; protection_ && index < regions_.size(); ++index) {
    if (regions_[index].is_file()) continue;
    const PageRun covered = Protection::covered(regions_[index]);
    for (const PageRun edge : {PageRun{0, covered.first},
                               PageRun::between(covered.end(), regions_[index].grid.all().end())}) {
      pages_[index].dirty.add(edge);
      pages_[index].data.add(edge);
    }
  }
  return take_reports();
}

// Everything that is learnt other than from the page tables.
Result<> Tracker::take_reports() {
  for (std::size_t index = 0; index < regions_.size(); ++index) {
    const Region& region = regions_[index];
    if (region.is_file()) {
      // Its lost end would pass for a hole.
      if (region.grid.size != 0) VERBENA_TRY(region.named(file::check_length(region.file)));
      continue;
    }
    if (expects_writes() && source_.collect_dirty) VERBENA_TRY(take_bitmap(index));
  }
  if (protection_) take_discards();
  return {};
}

Result<> Tracker::take_bitmap(std::size_t index) {
  // The caller counts pages from the region's first byte, whatever its alignment.
  const PageGrid& grid = regions_[index].grid;
  const PageGrid callers{.page_size = grid.page_size, .size = grid.size};
  bitmap_.assign((callers.all().count + 63) / 64, 0);
  VERBENA_TRY(source_.collect_dirty(index, bitmap_));
  for (std::uint64_t word = 0; word < bitmap_.size(); ++word) {
    for (std::uint64_t bits = bitmap_[word]; bits != 0; bits &= bits - 1) {
      const PageRun page = PageRun{word * 64 + std::countr_zero(bits), 1}.within(callers.all());
      if (!page.empty()) pages_[index].dirty.add(grid.pages_touching(callers.bytes_of(page)));
    }
  }
  return {};
}

void Tracker::take_discards() {
  for (const std::span<std::byte> pages : protection_->take_discards()) {
    for (std::size_t index = 0; index < regions_.size(); ++index) {
      const std::span<std::byte> memory = regions_[index].memory;
      const std::byte* start = std::max(pages.data(), memory.data());
      const std::byte* end = std::min(pages.data() + pages.size(), memory.data() + memory.size());
      if (start >= end || regions_[index].mapping.backing == Backing::kAnonymous) continue;
      pages_[index].dirty.add(
          regions_[index].grid.pages_touching({static_cast<std::uint64_t>(start - memory.data()),
                                               static_cast<std::uint64_t>(end - start)}));
    }
  }
}

Result<> Tracker::examine(std::size_t index, PageRun part, Protection::Rearm rearm) {
  const Region& region = regions_[index];
  Pages& pages = pages_[index];

  if (protection_ && region.mapping.backing == Backing::kAnonymous) {
    return region.named(protection_->scan(region, part, rearm, [&](PageRun run, State state) {
      if (state == State::kAbsent) pages.mark_empty(run);
      if (state != State::kWritable) return;
      pages.dirty.add(run);
      pages.data.add(run);
    }));
  }

  // Elsewhere a page can be unmapped and yet hold data, or be punched out and stay protected.
  std::vector<PageRun> doubtful;
  const auto doubt = [&](PageRun run) { join(doubtful, run); };
  if (protection_) {
    VERBENA_TRY(region.named(protection_->scan(region, part, rearm, [&](PageRun run, State state) {
      if (state == State::kUnmapped) return pages.data.for_each_run(run, doubt);
      pages.dirty.add(run);
    })));
  }
  pages.dirty.for_each_run(part, doubt);
  for (const PageRun span : doubtful) look_for_holes(index, span);
  return {};
}

void Tracker::look_for_holes(std::size_t index, PageRun span) {
  Pages& pages = pages_[index];
  std::uint64_t next = span.first;
  holes_.find_data(regions_[index], span, [&](PageRun run) {
    pages.mark_empty(PageRun::between(next, run.first));
    pages.data.add(run);
    next = run.end();
  });
  pages.mark_empty(PageRun::between(next, span.end()));
}

// Losing its data is a change like any other.
void Tracker::Pages::mark_empty(PageRun pages) {
  data.for_each_run(pages, [&](PageRun lost) {
    dirty.add(lost);
    data.remove(lost);
  });
}

}  // namespace verbena::memory
