#include "memory/tracking/checksums.hpp"

#include <xxhash.h>

#include <atomic>
#include <future>
#include <random>

#include "base/cores.hpp"
#include "base/thread.hpp"
#include "base/try.hpp"
#include "memory/zero.hpp"

namespace verbena::memory {
namespace {

constexpr std::uint64_t kSumsInBlock = 64;
// Small enough to stay in the cache between the copy and the checksum.
constexpr std::uint64_t kPieceSize = 256 << 10;
constexpr std::size_t kLeastPiecesForAThread = 16;
constexpr std::size_t kMostThreads = 16;

std::size_t threads_for(std::size_t pieces) {
  return std::clamp<std::size_t>(pieces / kLeastPiecesForAThread, 1,
                                 std::min(usable_cores(), kMostThreads));
}

std::uint64_t random_seed() {
  std::random_device source;
  return std::uniform_int_distribution<std::uint64_t>()(source);
}

}  // namespace

Checksums::Checksums(const SafeReader& reader, std::span<const Region> regions)
    : reader_(reader), regions_(regions), seed_(random_seed()) {
  for (const Region& region : regions) {
    const std::uint64_t count = region.grid.all().count;
    notes_.push_back({PageSet(count), PageSet(count)});
  }
}

std::uint64_t Checksums::sum_of(std::span<const std::byte> page) const {
  return XXH3_64bits_withSeed(page.data(), page.size(), seed_);
}

Expected<> Checksums::read(std::size_t region, PageRun pages, std::span<std::byte> to) {
  const auto began = std::chrono::steady_clock::now();
  const PageGrid& grid = regions_[region].grid;
  VERBENA_TRY(reader_.read(regions_[region], grid.bytes_of(pages).offset, to));
  bytes_read_ += to.size();
  Notes& notes = notes_[region];
  notes.known.add(pages);
  notes.filled.add(pages);
  for (PageRun page{pages.first, 1}; page.first < pages.end(); ++page.first) {
    const std::span<const std::byte> bytes = to.first(grid.bytes_of(page).size);
    to = to.subspan(bytes.size());
    if (is_zero(bytes)) {
      notes.filled.remove(page);
      continue;
    }
    std::vector<std::uint64_t>& block = notes.sums[page.first / kSumsInBlock];
    block.resize(kSumsInBlock);
    block[page.first % kSumsInBlock] = sum_of(bytes);
  }
  time_reading_ += std::chrono::steady_clock::now() - began;
  return {};
}

void Checksums::note_zeros(std::size_t region, PageRun pages) {
  notes_[region].known.add(pages);
  notes_[region].filled.remove(pages);
}

Expected<> Checksums::compare_piece(std::size_t region, PageRun pages, std::span<std::byte> space,
                                    std::vector<PageRun>& changed) const {
  const PageGrid& grid = regions_[region].grid;
  const ByteRange range = grid.bytes_of(pages);
  VERBENA_TRY(reader_.read(regions_[region], range.offset, space.first(range.size)));
  const Notes& notes = notes_[region];
  for (PageRun page{pages.first, 1}; page.first < pages.end(); ++page.first) {
    const std::span<const std::byte> bytes = space.first(grid.bytes_of(page).size);
    space = space.subspan(bytes.size());
    const bool is_same =
        notes.filled.contains(page)
            ? sum_of(bytes) == notes.sums.at(page.first / kSumsInBlock)[page.first % kSumsInBlock]
            : is_zero(bytes);
    if (is_same) continue;
    if (changed.empty() || changed.back().end() != page.first) changed.push_back({page.first, 0});
    ++changed.back().count;
  }
  return {};
}

Expected<std::vector<PageRun>> Checksums::compare(std::size_t region,
                                                  std::span<const PageRun> runs) const {
  const std::uint64_t piece_pages = std::max<std::uint64_t>(kPieceSize / page_size(), 1);
  std::vector<PageRun> pieces;
  std::uint64_t longest = 0;
  for (const PageRun run : runs) {
    for (PageRun piece{run.first, piece_pages}; piece.first < run.end();
         piece.first = piece.end()) {
      longest = std::max(longest, pieces.emplace_back(piece.within(run)).count);
    }
  }
  std::atomic<std::size_t> next = 0;
  const auto compare_some = [&]() -> Expected<std::vector<PageRun>> {
    std::vector<std::byte> space(longest * page_size());
    std::vector<PageRun> changed;
    for (std::size_t index = next++; index < pieces.size(); index = next++) {
      VERBENA_TRY(compare_piece(region, pieces[index], space, changed));
    }
    return changed;
  };

  std::vector<std::future<Expected<std::vector<PageRun>>>> others;
  std::vector<std::jthread> threads;
  try {
    while (threads.size() + 1 < threads_for(pieces.size())) {
      std::packaged_task<Expected<std::vector<PageRun>>()> task(compare_some);
      auto result = task.get_future();
      threads.push_back(
          start_thread("verbena-verify", [task = std::move(task)]() mutable { task(); }));
      others.push_back(std::move(result));
    }
  } catch (const ThreadError&) {  // NOLINT(bugprone-empty-catch): fewer threads do the work.
  }
  std::vector<PageRun> changed = VERBENA_TRY(compare_some());
  for (auto& other : others) {
    const std::vector<PageRun> more = VERBENA_TRY(other.get());
    changed.insert(changed.end(), more.begin(), more.end());
  }
  return changed;
}

std::chrono::duration<double> Checksums::time_to_compare() const {
  if (bytes_read_ == 0) return {};
  std::uint64_t bytes = 0;
  for (const Notes& notes : notes_) bytes += notes.filled.count() * page_size();
  return time_reading_ * static_cast<double>(bytes) /
         static_cast<double>(bytes_read_ * threads_for(bytes / kPieceSize));
}

}  // namespace verbena::memory
