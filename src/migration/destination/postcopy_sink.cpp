#include "migration/destination/postcopy_sink.hpp"

namespace verbena::migration {

using memory::kHugePage;
using memory::page_size;
using memory::PageRun;
using memory::Placer;

constexpr auto kInTurn = PostcopyStats::Turn::kInTurn;

Expected<> PostcopySink::clear(const PageRange& zeros) {
  return arrivals_.place_zeros({zeros.region, zeros.pages}, kInTurn);
}

// It ends with the huge page in which it starts.
memory::ByteRange PostcopySink::first_wanted(const Part& part) {
  const PageRun run = arrivals_.placer().first_missing(spot_of(part));
  const std::uint64_t offset = run.first * page_size();
  const std::size_t into_huge_page =
      (arrivals_.placer().area(part.region).address + offset) % kHugePage;
  return {offset, std::min(run.count * page_size(), kHugePage - into_huge_page)};
}

std::optional<PageSink::Target> PostcopySink::find_target(const Part& part) {
  if (part.bytes.size != kHugePage || !arrivals_.placer().area(part.region).takes_moves)
    return std::nullopt;
  // They are asked for late: locked memory goes first to the buffers that must exist.
  if (free_movables_.empty() && may_get_movable_) {
    auto buffer = rdma::Buffer::create(domain_, kHugePage, rdma::Access::kLocal, kHugePage);
    if (buffer) free_movables_.push_back(std::move(*buffer));
    may_get_movable_ = buffer.has_value();
  }
  if (free_movables_.empty()) return std::nullopt;
  const rdma::Buffer& movable = busy_movables_.emplace_back(std::move(free_movables_.back()));
  free_movables_.pop_back();
  return Target{.bytes = movable.bytes(), .lkey = movable.lkey()};
}

Expected<std::span<std::byte>> PostcopySink::find_space(const Part& part,
                                                        std::span<std::byte> /*spare*/) {
  const Placer::Spot spot = spot_of(part);
  if (spot.area != gathered_.area || spot.pages.first != gathered_.pages.end() ||
      (gathered_.pages.count + spot.pages.count) * page_size() > kHugePage) {
    VERBENA_TRY(flush());
    gathered_ = {spot.area, {spot.pages.first, 0}};
  }
  return gathering_.bytes().subspan(gathered_.pages.count * page_size(), part.bytes.size);
}

Expected<> PostcopySink::store(const Part& part, std::span<std::byte> plain) {
  if (plain.data() >= gathering_.bytes().data() && plain.data() <= &gathering_.bytes().back()) {
    gathered_.pages.count += spot_of(part).pages.count;
    return {};
  }
  if (busy_movables_.empty() || plain.data() != busy_movables_.front().bytes().data()) {
    return arrivals_.place(spot_of(part), plain, kInTurn);
  }
  free_movables_.push_back(std::move(busy_movables_.front()));
  busy_movables_.pop_front();
  return arrivals_.place(spot_of(part), plain, kInTurn, Placer::Handing::kMove);
}

Expected<> PostcopySink::flush() {
  const Placer::Spot all = std::exchange(gathered_, {});
  for (PageRun rest = all.pages; !rest.empty();) {
    const PageRun run = arrivals_.placer().first_missing({all.area, rest});
    if (run.empty()) break;
    const std::uintptr_t address =
        arrivals_.placer().area(all.area).address + run.first * page_size();
    const std::span<std::byte> plain = gathering_.bytes().subspan(
        (run.first - all.pages.first) * page_size(), run.count * page_size());
    const bool is_huge = plain.size() == kHugePage && address % kHugePage == 0;
    VERBENA_TRY(arrivals_.place({all.area, run}, plain, kInTurn,
                                is_huge ? Placer::Handing::kMove : Placer::Handing::kCopy));
    rest = PageRun::between(run.end(), rest.end());
  }
  return {};
}

}  // namespace verbena::migration
