#include "migration/lanes.hpp"

#include <sched.h>

#include <algorithm>

#include "base/try.hpp"
#include "migration/guarded.hpp"
#include "rdma/reader.hpp"

namespace verbena::migration {
namespace {

// Small enough to stay in the cache between the READ and the copy out.
constexpr std::size_t kStagingSize = 512 << 10;

}  // namespace

// Pages are read straight into the region. For a file, or memory that the device will not
// register, they pass through the lane's staging buffer.
class Lanes::Lane {
 public:
  Lane(Lanes& lanes, rdma::Connection& connection, std::unique_ptr<rdma::Waiter> waiter,
       rdma::Buffer staging, std::chrono::milliseconds timeout)
      : lanes_(lanes),
        waiter_(std::move(waiter)),
        staging_(std::move(staging)),
        reader_(connection, *waiter_, timeout) {}

  Result<> land(const Offer& offer) {
    for (const Extent& extent : offer.extents) {
      VERBENA_TRY(extent.kind == Extent::Kind::kData
                      ? fetch(extent)
                      : lanes_.regions_[extent.region].clear(extent.pages));
    }
    return finish();
  }

 private:
  struct Staged {
    const memory::Region* region;
    std::uint64_t offset;
    std::span<std::byte> bytes;
  };

  Result<> fetch(const Extent& extent) {
    const memory::Region& region = lanes_.regions_[extent.region];
    rdma::Chunks& chunks = lanes_.chunks_[extent.region];
    const memory::ByteRange whole = region.grid.bytes_of(extent.pages);
    for (std::uint64_t at = whole.offset; at < whole.end();) {
      const rdma::RemoteAddress source{extent.address + (at - whole.offset), extent.key};
      std::span<std::byte> target;
      std::uint32_t key = staging_.local_key();
      if (const ibv_mr* mr =
              region.is_file() ? nullptr : chunks.registration_at(&region.memory[at])) {
        const std::span<std::byte> chunk = chunks.around(&region.memory[at]);
        target = chunk.subspan(&region.memory[at] - chunk.data());
        target = target.first(std::min(target.size(), whole.end() - at));
        key = mr->lkey;
      } else {
        target = VERBENA_TRY(stage(region, {at, whole.end() - at}));
      }
      VERBENA_TRY(reader_.read(target, key, source));
      at += target.size();
    }
    return {};
  }

  // Finds space for the front of `wanted`.
  Result<std::span<std::byte>> stage(const memory::Region& region, memory::ByteRange wanted) {
    if (staging_used_ == kStagingSize) VERBENA_TRY(finish());
    const std::span<std::byte> space = staging_.bytes().subspan(
        staging_used_, std::min(wanted.size, kStagingSize - staging_used_));
    staging_used_ += space.size();
    staged_.push_back({&region, wanted.offset, space});
    return space;
  }

  Result<> finish() {
    VERBENA_TRY(reader_.finish());
    for (const Staged& it : staged_) VERBENA_TRY(it.region->write(it.offset, it.bytes));
    staged_.clear();
    staging_used_ = 0;
    return {};
  }

  Lanes& lanes_;
  const std::unique_ptr<rdma::Waiter> waiter_;
  const rdma::Buffer staging_;
  rdma::Reader reader_;
  std::vector<Staged> staged_;
  std::size_t staging_used_ = 0;
};

Lanes::Lanes(const rdma::Domain& domain, std::span<const memory::Region> regions,
             const rdma::Waiter& owner)
    : domain_(domain), regions_(regions), owner_(owner) {
  for (const memory::Region& region : regions) {
    chunks_.emplace_back(domain, region.memory, rdma::Access::kLocal);
  }
}

Lanes::~Lanes() { stop_.request_stop(); }

std::uint8_t Lanes::suitable_count() {
  cpu_set_t allowed;
  const int cores =
      sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : kMaxLanes;
  // With two, one keeps the link busy while the other is between offers.
  return static_cast<std::uint8_t>(std::clamp<int>(cores, 2, kMaxLanes));
}

Result<> Lanes::register_all() {
  for (rdma::Chunks& chunks : chunks_) VERBENA_TRY(chunks.register_all());
  return {};
}

Result<> Lanes::start(rdma::Connection& connection, std::chrono::milliseconds timeout) {
  auto waiter = VERBENA_TRY(rdma::Waiter::create(stop_.get_token()));
  auto staging = VERBENA_TRY(rdma::Buffer::create(domain_, kStagingSize, rdma::Access::kLocal));
  lanes_.push_back(
      std::make_unique<Lane>(*this, connection, std::move(waiter), std::move(staging), timeout));
  threads_.emplace_back([this, lane = lanes_.back().get()] { work(*lane); });
  return {};
}

void Lanes::submit(Offer offer) {
  {
    const std::scoped_lock lock(mutex_);
    waiting_.push_back(std::move(offer));
  }
  has_work_.notify_one();
}

Result<std::vector<std::uint64_t>> Lanes::take_landed() {
  const std::scoped_lock lock(mutex_);
  VERBENA_TRY(health_);
  return std::exchange(landed_, {});
}

void Lanes::work(Lane& lane) {
  const std::stop_token stop = stop_.get_token();
  std::unique_lock lock(mutex_);
  while (has_work_.wait(lock, stop, [&] { return !waiting_.empty(); }) && health_ &&
         !stop.stop_requested()) {
    const Offer offer = std::move(waiting_.front());
    waiting_.pop_front();
    lock.unlock();
    const Result<> outcome = guarded([&] { return lane.land(offer); });
    lock.lock();
    if (health_) health_ = outcome;
    landed_.push_back(offer.number);
    // Waking costs the lanes a core for a moment, so with plenty to do they report in batches.
    const bool is_due = !outcome || waiting_.size() < kMaxOffersInFlight / 2;
    lock.unlock();
    if (is_due) owner_.wake();
    lock.lock();
  }
}

}  // namespace verbena::migration
