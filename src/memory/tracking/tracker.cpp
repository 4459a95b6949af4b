#include "memory/tracking/tracker.hpp"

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

// The pages of the region that `memory` touches.
PageRun pages_under(const Region& region, std::span<const std::byte> memory) {
  const std::byte* base = region.memory.data();
  const std::byte* start = std::max(memory.data(), base);
  const std::byte* end = std::min(memory.data() + memory.size(), base + region.memory.size());
  if (start >= end) return {};
  return region.grid.pages_touching(
      {static_cast<std::uint64_t>(start - base), static_cast<std::uint64_t>(end - start)});
}

}  // namespace

Tracker::Tracker(const Source& source, std::span<const Region> regions,
                 std::unique_ptr<SafeReader> reader)
    : source_(source), regions_(regions), reader_(std::move(reader)) {
  for (const Region& region : regions) {
    const PageRun all = region.grid.all();
    const PageSet none(all.count);
    pages_.push_back({none, none, none, none});
    pages_.back().dirty.add(all);
  }
}

Expected<Tracker> Tracker::create(const Source& source, std::span<const Region> regions,
                                  Tracking wanted) {
  Tracker tracker(source, regions, VERBENA_TRY(SafeReader::create()));
  VERBENA_TRY(tracker.choose_tracking(wanted));
  return tracker;
}

Expected<> Tracker::choose_tracking(Tracking wanted) {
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
    // A bitmap that only adds to write protection must not take its place for a passing shortage.
    if (protection.error().code == ErrorCode::kSystem) return tl::unexpected(protection.error());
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

bool Tracker::distrust(std::optional<std::span<const std::byte>> memory) {
  bool has_added = false;
  for (std::size_t index = 0; index < regions_.size(); ++index) {
    Pages& pages = pages_[index];
    const PageRun wanted =
        memory ? pages_under(regions_[index], *memory) : regions_[index].grid.all();
    pages.at_risk.for_each_gap(wanted, [&](PageRun gap) {
      has_added = true;
      pages.at_risk.add(gap);
      // Nobody looked for pins before the copies of a pause, which was meant to be the last.
      if (has_paused_) pages.dirty.add(gap);
      // A hole may have been pinned and still hold zeros, and then did not count as written.
      pages.data.for_each_gap(gap, [&](PageRun hole) { pages.dirty.add(hole); });
    });
  }
  return has_added;
}

Expected<> Tracker::collect() {
  VERBENA_TRY(take_reports());
  for (std::size_t index = 0; index < regions_.size(); ++index) {
    VERBENA_TRY(examine(index, regions_[index].grid.all(), Protection::Rearm::kYes));
  }
  has_collected_ = true;
  return {};
}

Expected<> Tracker::collect_last(std::size_t region, PageRun part) {
  if (expects_writes()) VERBENA_TRY(examine(region, part, Protection::Rearm::kNo));
  recheck_discards(region, part);
  return verify(region, part);
}

bool Tracker::needs_last_scan() const {
  return expects_writes() ||
         std::ranges::any_of(pages_, [](const Pages& pages) { return pages.at_risk.count() != 0; });
}

Expected<> Tracker::begin_last() {
  has_paused_ = true;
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
Expected<> Tracker::take_reports() {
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

Expected<> Tracker::take_bitmap(std::size_t index) {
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
  for (const std::span<std::byte> memory : protection_->take_discards()) {
    for (std::size_t index = 0; index < regions_.size(); ++index) {
      const Backing backing = regions_[index].mapping.backing;
      const PageRun run = pages_under(regions_[index], memory);
      if (backing == Backing::kAnonymous) continue;
      pages_[index].dirty.add(run);
      // A private mapping of a file goes back to the file's bytes, not to zeros.
      (backing == Backing::kOther ? pages_[index].at_risk : pages_[index].discarded).add(run);
    }
  }
}

Expected<> Tracker::examine(std::size_t index, PageRun part, Protection::Rearm rearm) {
  const Region& region = regions_[index];
  Pages& pages = pages_[index];

  if (protection_ && region.mapping.backing == Backing::kAnonymous) {
    return examine_anonymous(index, part, rearm);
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

Expected<> Tracker::examine_anonymous(std::size_t index, PageRun part, Protection::Rearm rearm) {
  const Region& region = regions_[index];
  Pages& pages = pages_[index];
  const auto mark_written = [&](PageRun run) {
    pages.dirty.add(run);
    pages.data.add(run);
  };
  // Without PAGEMAP_SCAN, a hole that was only read looks like one that was written to.
  const bool must_read_holes = tracking_ == Tracking::kSynchronous && has_collected_;
  std::vector<PageRun> were_holes;
  VERBENA_TRY(region.named(protection_->scan(region, part, rearm, [&](PageRun run, State state) {
    if (PageTables::is_hole(state)) pages.mark_empty(run);
    if (state != State::kWritable) return;
    if (!must_read_holes) return mark_written(run);
    pages.data.for_each_gap(run, [&](PageRun gap) { were_holes.push_back(gap); });
    pages.data.for_each_run(run, mark_written);
  })));
  // They are protected by now, so a write after this look is seen at the next.
  const auto note_zeros = [&](PageRun zeros) {
    pages.at_risk.for_each_run(zeros, [&](PageRun run) { pages.dirty.add(run); });
  };
  for (const PageRun run : were_holes) for_each_zero_run(index, run, note_zeros, mark_written);
  return {};
}

// A page that cannot be read so goes to both.
void Tracker::for_each_zero_run(std::size_t index, PageRun pages,
                                const std::function<void(PageRun)>& zero,
                                const std::function<void(PageRun)>& other) {
  while (!pages.empty()) {
    const std::span<const ZeroScanner::Run> runs = zeros_.scan(regions_[index], pages, SIZE_MAX);
    for (const ZeroScanner::Run& run : runs) (run.is_zero ? zero : other)(run.pages);
    const PageRun unknown = pages.within({pages.first, runs.empty() ? kNearbyPages : 0});
    if (!unknown.empty()) zero(unknown), other(unknown);
    pages = PageRun::between(runs.empty() ? unknown.end() : runs.back().pages.end(), pages.end());
  }
}

// A discard that came after the page was sent leaves a hole, which `examine` has found. But if the
// page has been read since, it is there again, still protected, and only its zeros give it away.
void Tracker::recheck_discards(std::size_t index, PageRun part) {
  Pages& pages = pages_[index];
  std::vector<PageRun> suspects;
  pages.discarded.for_each_run(part, [&](PageRun discarded) {
    pages.dirty.for_each_gap(discarded, [&](PageRun clean) {
      pages.data.for_each_run(clean, [&](PageRun run) { suspects.push_back(run); });
    });
  });
  for (const PageRun run : suspects) {
    for_each_zero_run(index, run, [&](PageRun zeros) { pages.dirty.add(zeros); }, [](PageRun) {});
  }
}

Expected<> Tracker::verify(std::size_t index, PageRun part) {
  Pages& pages = pages_[index];
  std::vector<PageRun> clean;
  checksums_.known(index).for_each_run(part, [&](PageRun known) {
    pages.dirty.for_each_gap(known, [&](PageRun run) { clean.push_back(run); });
  });
  if (clean.empty()) return {};

  // Holes are looked for anew, since they may have come or gone unseen too. None is read.
  for (const PageRun run : clean) {
    pages.data.remove(run);
    holes_.find_data(regions_[index], run, [&](PageRun data) { pages.data.add(data); });
  }
  const auto mismatch = [&](PageRun run) {
    pages.dirty.add(run);
    verified_.mismatched += run.count;
  };
  std::vector<PageRun> to_read;
  for (const PageRun run : clean) {
    verified_.compared += run.count;
    pages.data.for_each_run(run, [&](PageRun data) { to_read.push_back(data); });
    pages.data.for_each_gap(
        run, [&](PageRun hole) { checksums_.filled(index).for_each_run(hole, mismatch); });
  }
  for (const PageRun run : VERBENA_TRY(checksums_.compare(index, to_read))) mismatch(run);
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
