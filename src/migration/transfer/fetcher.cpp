#include "migration/transfer/fetcher.hpp"

#include "base/try.hpp"
#include "migration/protocol/bounds.hpp"

namespace verbena::migration {

static_assert(Fetcher::kBlock >= kMaxPageSize && kMaxPageSize >= kMaxEncoded);

Expected<> check_offered(std::span<const memory::Region> regions, const Extent& extent,
                         const PageCodec& codec) {
  VERBENA_TRY(check_within(regions, extent.region, extent.pages));
  return codec.check(extent, regions[extent.region].grid.bytes_of(extent.pages).size);
}

Expected<Fetcher> Fetcher::create(const session::ConnectionGroup& connections,
                                  std::span<const memory::Region> regions, Sinks sinks,
                                  std::uint64_t largest_window) {
  Fetcher fetcher(connections, regions, std::move(sinks), std::max(largest_window, kBlock));
  VERBENA_TRY(fetcher.add_block());
  return fetcher;
}

PageSink& Fetcher::sink_of(std::uint32_t region) const {
  return *(sinks_.of_state && region + 1 == regions_.size() ? sinks_.of_state : sinks_.of_pages);
}

Expected<> Fetcher::add(const Extent& extent) {
  if (extent.kind == Extent::Kind::kZero) {
    return sink_of(extent.region).clear({extent.region, extent.pages});
  }
  const memory::ByteRange bytes = regions_[extent.region].grid.bytes_of(extent.pages);
  queued_.push_back({extent, added_++, {extent.region, bytes}});
  return {};
}

Expected<> Fetcher::deliver(const Extent& extent, std::span<std::byte> arrived) {
  if (extent.kind == Extent::Kind::kZero) return add(extent);
  const PageSink::Part part{extent.region, regions_[extent.region].grid.bytes_of(extent.pages)};
  const std::uint64_t size = extent.encoded_size(part.bytes.size);
  if (extent.address > arrived.size() || size > arrived.size() - extent.address) {
    return violation("an extent beyond the bytes that came with its offer");
  }
  if (sink_of(part.region).first_wanted(part).size == 0) return {};
  return store(extent, part, arrived.subspan(extent.address, size));
}

std::uint64_t Fetcher::stored() const {
  if (!under_way_.empty()) return under_way_.front().number;
  return queued_.empty() ? added_ : queued_.front().number;
}

Expected<> Fetcher::add_block() {
  filling_ = &blocks_.emplace_back(
      Block{VERBENA_TRY(rdma::Buffer::create(*domain_, kBlock, rdma::Access::kLocal))});
  return {};
}

// The first blocks are preferred, since they are the likeliest to be in the cache.
bool Fetcher::find_block(std::size_t size) {
  if (filling_->used + size <= kBlock) return true;
  if (const auto free = std::ranges::find(blocks_, 0U, &Block::jobs); free != blocks_.end()) {
    filling_ = &*free;
    return true;
  }
  if (!may_add_blocks_ || blocks_.size() * kBlock >= window()) return false;
  return may_add_blocks_ = add_block().has_value();
}

// Cuts the job's part to what fits. False while staging is too full.
bool Fetcher::find_target(Job& job) {
  std::uint64_t& size = job.part.bytes.size;
  const bool is_plain = job.extent.is_plain();
  // Only so many READs can be in flight. In staging, neighbours become one.
  const bool is_worth_a_copy = largest_window_ > kBlock && path_.is_long() && size < kShortExtent;
  if (is_plain && !is_worth_a_copy) {
    if (std::optional<PageSink::Target> direct = sink_of(job.part.region).find_target(job.part)) {
      job.target = std::move(*direct);
      size = job.target.bytes.size();
      return true;
    }
  }
  if (!find_block(is_plain ? 1 : job.extent.encoded_size(size))) return false;
  job.block = filling_;
  if (is_plain) size = std::min(size, kBlock - filling_->used);
  job.target = {filling_->buffer.bytes().subspan(filling_->used, job.extent.encoded_size(size)),
                filling_->buffer.lkey()};
  filling_->used += job.target.bytes.size();
  ++filling_->jobs;
  return true;
}

Expected<> Fetcher::start_reads(const Read& read, std::size_t most_under_way) {
  if (queued_.empty()) return {};
  const PathEstimate::Ticket ticket = path_.begin(Clock::now());
  while (!queued_.empty() && under_way_.size() < most_under_way && bytes_under_way_ < window()) {
    Job& rest = queued_.front();
    const memory::ByteRange wanted = sink_of(rest.part.region).first_wanted(rest.part);
    if (wanted.size == 0) {
      queued_.pop_front();
      continue;
    }
    Job job = rest;
    job.ticket = ticket;
    if (job.extent.is_plain()) job.part.bytes = wanted;
    if (!find_target(job)) break;
    const memory::ByteRange taken = job.part.bytes;
    const std::uint64_t start = regions_[job.part.region].grid.bytes_of(job.extent.pages).offset;
    const Job& started = under_way_.emplace_back(std::move(job));
    bytes_under_way_ += started.target.bytes.size();
    VERBENA_TRY(read(started.target.bytes, started.target.lkey,
                     {rest.extent.address + (taken.offset - start), rest.extent.rkey}));
    rest.part.bytes = {taken.end(), rest.part.bytes.end() - taken.end()};
    if (rest.part.bytes.size == 0) queued_.pop_front();
  }
  return {};
}

Expected<> Fetcher::store(const Extent& extent, const PageSink::Part& part,
                          std::span<std::byte> arrived) {
  PageSink& sink = sink_of(part.region);
  if (extent.is_plain()) return sink.store(part, arrived);
  const std::span<std::byte> plain = VERBENA_TRY(sink.find_space(
      part, extent.compressed_size != 0 ? std::span(spare_.get(), part.bytes.size) : arrived));
  VERBENA_TRY(codec_->decode(extent, arrived, plain));
  return sink.store(part, plain);
}

Expected<> Fetcher::land(std::uint64_t done, std::uint64_t extents) {
  const Time now = Clock::now();
  for (; reads_landed_ < done && stored() < extents; ++reads_landed_, under_way_.pop_front()) {
    const Job& job = under_way_.front();
    path_.end(job.ticket, job.target.bytes.size(), now);
    bytes_under_way_ -= job.target.bytes.size();
    VERBENA_TRY(store(job.extent, job.part, job.target.bytes));
    if (job.block != nullptr && --job.block->jobs == 0) job.block->used = 0;
  }
  return stored() >= extents ? sinks_.of_pages->flush() : Expected<>();
}

}  // namespace verbena::migration
