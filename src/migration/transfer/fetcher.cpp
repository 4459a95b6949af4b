#include "migration/transfer/fetcher.hpp"

#include "base/try.hpp"
#include "migration/protocol/bounds.hpp"

namespace verbena::migration {

Expected<> check_offered(std::span<const memory::Region> regions, const Extent& extent,
                         const PageCodec& codec) {
  VERBENA_TRY(check_within(regions, extent.region, extent.pages));
  return codec.check(extent, regions[extent.region].grid.bytes_of(extent.pages).size);
}

Expected<Fetcher> Fetcher::create(const session::ConnectionGroup& connections,
                                  std::span<const memory::Region> regions,
                                  std::unique_ptr<PageSink> sink) {
  static_assert(kStagingSize >= std::max<std::uint64_t>(kMaxSealed, kMaxPageSize));
  rdma::Buffer staging =
      VERBENA_TRY(rdma::Buffer::create(*connections.domain(), kStagingSize, rdma::Access::kLocal));
  return Fetcher(regions, PageCodec::create(connections.data_key()), std::move(sink),
                 std::move(staging));
}

Expected<> Fetcher::add(const Extent& extent) {
  if (extent.kind == Extent::Kind::kZero) return sink_->clear({extent.region, extent.pages});
  const memory::ByteRange bytes = regions_[extent.region].grid.bytes_of(extent.pages);
  queued_.push_back({extent, added_++, {extent.region, bytes}});
  return {};
}

std::uint64_t Fetcher::stored() const {
  if (!under_way_.empty()) return under_way_.front().number;
  return queued_.empty() ? added_ : queued_.front().number;
}

// Nothing, while staging is too full.
std::optional<PageSink::Target> Fetcher::find_target(const PageSink::Part& part) {
  if (codec_->is_plain()) {
    if (std::optional<PageSink::Target> direct = sink_->find_target(part)) return direct;
  }
  const std::size_t size = std::min(part.bytes.size, kStagingSize - staging_used_);
  if (size == 0 || (size < part.bytes.size && !codec_->is_plain())) return std::nullopt;
  const std::span<std::byte> space = staging_.bytes().subspan(staging_used_, size);
  staging_used_ += size;
  return PageSink::Target{space, staging_.lkey()};
}

Expected<> Fetcher::start_reads(const Read& read, std::size_t most_under_way) {
  while (!queued_.empty() && under_way_.size() < most_under_way &&
         (under_way_.empty() || !under_way_.back().target.is_exclusive)) {
    Job& job = queued_.front();
    PageSink::Part part{job.part.region, sink_->first_wanted(job.part)};
    if (part.bytes.size == 0) {
      queued_.pop_front();
      continue;
    }
    if (!codec_->is_plain()) part = job.part;
    std::optional<PageSink::Target> target = find_target(part);
    if (!target) break;
    part.bytes.size = target->bytes.size();
    const std::uint64_t start = regions_[part.region].grid.bytes_of(job.extent.pages).offset;
    const Job& started =
        under_way_.emplace_back(Job{job.extent, job.number, part, std::move(*target)});
    VERBENA_TRY(read(started.target.bytes, started.target.lkey,
                     {job.extent.address + (part.bytes.offset - start), job.extent.rkey}));
    job.part.bytes = {part.bytes.end(), job.part.bytes.end() - part.bytes.end()};
    if (job.part.bytes.size == 0) queued_.pop_front();
  }
  return {};
}

Expected<> Fetcher::land(std::uint64_t done) {
  for (; reads_landed_ < done; ++reads_landed_, under_way_.pop_front()) {
    const Job& job = under_way_.front();
    const std::span<std::byte> arrived = job.target.bytes;
    const std::span<std::byte> plain =
        codec_->is_plain() ? arrived : VERBENA_TRY(sink_->find_space(job.part, arrived));
    VERBENA_TRY(codec_->decode(job.extent, arrived, plain));
    VERBENA_TRY(sink_->store(job.part, plain));
  }
  if (under_way_.empty()) staging_used_ = 0;
  return is_idle() ? sink_->flush() : Expected<>();
}

}  // namespace verbena::migration
