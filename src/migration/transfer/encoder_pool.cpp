#include "migration/transfer/encoder_pool.hpp"

#include "base/cores.hpp"
#include "base/thread.hpp"
#include "errors/guarded.hpp"
#include "migration/transfer/staging.hpp"

namespace verbena::migration {
namespace {

// Enough to make the system call cheap, and little enough to stay in the cache.
constexpr std::size_t kPlainSize = 256 << 10;
static_assert(kPlainSize >= std::max<std::size_t>(kMaxEncoded, kMaxPageSize));

// The pages of the first extent, and of those that follow on from it, as far as they fit.
memory::PageRun pages_to_read(std::span<const Extent> extents) {
  memory::PageRun pages = extents.front().pages;
  for (const Extent& next : extents.subspan(1)) {
    if (next.kind != Extent::Kind::kData || next.region != extents.front().region ||
        next.pages.first != pages.end() ||
        (pages.count + next.pages.count) * memory::page_size() > kPlainSize) {
      break;
    }
    pages.count += next.pages.count;
  }
  return pages;
}

}  // namespace

EncoderPool::Tools::Tools(const std::optional<session::DataKey>& key)
    : codec(PageCodec::create(key)),
      compressing_codec(PageCodec::create(key, true)),
      plain(kPlainSize) {}

std::size_t EncoderPool::suitable_count() {
  static const std::size_t count = std::min(usable_cores(), Staging::kFirstSlots);
  return count;
}

EncoderPool::EncoderPool(const std::optional<session::DataKey>& key, const rdma::Waiter& owner,
                         const memory::SafeReader& reader, std::span<const memory::Region> regions)
    : owner_(owner), reader_(reader), regions_(regions), owners_tools_(key) {
  while (threads_.size() < suitable_count()) {
    threads_.push_back(start_thread(
        "verbena-encode",
        [this, own = Tools(key)](const std::stop_token& stop) mutable { work(stop, own); }));
  }
}

Expected<EncoderPool::Result> EncoderPool::encode_all(Job& job, Tools& tools) const {
  const Clock::duration began = thread_cpu_time();
  Result result{std::move(job.offer)};
  tools.compressing_codec->set_effort(effort_);
  auto copy = job.plain.begin();
  std::span<std::byte> read_ahead;
  for (std::span<Extent> rest = result.offer.extents; !rest.empty(); rest = rest.subspan(1)) {
    Extent& extent = rest.front();
    if (extent.kind != Extent::Kind::kData) continue;
    std::span<const std::byte> plain = *copy++;
    if (!plain.empty()) {
      read_ahead = {};
    } else {
      const memory::Region& region = regions_[extent.region];
      if (read_ahead.empty()) {
        const memory::ByteRange bytes = region.grid.bytes_of(pages_to_read(rest));
        read_ahead = std::span(tools.plain).first(bytes.size);
        VERBENA_TRY(reader_.read(region, bytes.offset, read_ahead));
      }
      plain = read_ahead.first(region.grid.bytes_of(extent.pages).size);
      read_ahead = read_ahead.subspan(plain.size());
    }
    const bool compresses = job.compresses && may_compress_;
    const std::span<std::byte> space = job.slot.subspan(result.size, plain.size());
    extent.address = reinterpret_cast<std::uintptr_t>(space.data());
    VERBENA_TRY((compresses ? tools.compressing_codec : tools.codec)
                    ->encode(extent, job.round, plain, space));
    result.size += extent.encoded_size(plain.size());
    if (compresses) result.tried += plain.size();
  }
  result.took = thread_cpu_time() - began;
  return result;
}

void EncoderPool::submit(Job job) {
  {
    const std::scoped_lock lock(mutex_);
    entries_.push_back({std::move(job)});
  }
  has_work_.notify_one();
}

Expected<std::optional<EncoderPool::Result>> EncoderPool::take_encoded() {
  const std::scoped_lock lock(mutex_);
  if (entries_.empty() || !entries_.front().outcome) return std::nullopt;
  Entry entry = std::move(entries_.front());
  entries_.pop_front();
  --begun_;
  return VERBENA_TRY(std::move(entry.outcome).value());
}

Expected<EncoderPool::Result> EncoderPool::encode_now(Job job) {
  return encode_all(job, owners_tools_);
}

void EncoderPool::work(const std::stop_token& stop, Tools& tools) {
  std::unique_lock lock(mutex_);
  while (has_work_.wait(lock, stop, [this] { return begun_ < entries_.size(); }) &&
         !stop.stop_requested()) {
    Entry& entry = entries_[begun_++];
    lock.unlock();
    Expected<Result> outcome = guarded([&] { return encode_all(entry.job, tools); });
    lock.lock();
    entry.outcome = std::move(outcome);
    owner_.wake();
  }
}

}  // namespace verbena::migration
