#include "migration/transfer/lane_pool.hpp"

#include <algorithm>

#include "base/cores.hpp"
#include "base/thread.hpp"
#include "base/try.hpp"
#include "errors/guarded.hpp"

namespace verbena::migration {

LanePool::~LanePool() { stop_.request_stop(); }

// With two, one keeps the link busy while the other is between offers. In postcopy they share the
// cores with the workload, which is at risk until they are done, so they claim a larger part.
std::uint8_t LanePool::suitable_count(bool for_postcopy) {
  const std::size_t wanted = usable_cores() * (for_postcopy ? 2 : 1);
  return static_cast<std::uint8_t>(std::clamp<std::size_t>(wanted, 2, kMaxLanes));
}

Expected<> LanePool::start(std::chrono::milliseconds timeout,
                           const std::function<Expected<std::unique_ptr<PageSink>>()>& make_sink) {
  landed_.reserve(kMaxOffersInFlight);  // So that a lane can always say that it has failed.
  for (const auto& connection : connections_.lanes()) {
    auto waiter = VERBENA_TRY(rdma::Waiter::create(stop_.get_token()));
    const rdma::Reader reader(*connection, *waiter, timeout);
    auto sink = VERBENA_TRY(make_sink());
    Fetcher fetcher = VERBENA_TRY(Fetcher::create(connections_, regions_, std::move(sink)));
    Worker& worker = workers_.emplace_back(Worker{std::move(waiter), reader, std::move(fetcher)});
    const bool is_spare = workers_.size() >= std::max<std::size_t>(usable_cores(), 2);
    threads_.push_back(
        start_thread("verbena-lane", [this, &worker, is_spare] { work(worker, is_spare); }));
  }
  return {};
}

Expected<> LanePool::check(const Offer& offer) const {
  if (in_flight_.size() == kMaxOffersInFlight || in_flight_.contains(offer.number)) {
    return violation("an offer out of turn");
  }
  for (const Extent& extent : offer.extents) VERBENA_TRY(check_offered(regions_, extent, *codec_));
  return {};
}

void LanePool::submit(Offer offer, const Tally& tally) {
  InFlight& entry = in_flight_[offer.number];
  entry = {std::move(offer), tally};
  {
    const std::scoped_lock lock(mutex_);
    waiting_.push_back(&entry.offer);
  }
  has_work_.notify_one();
}

Expected<std::vector<LanePool::InFlight>> LanePool::acknowledge_landed() {
  std::unique_lock lock(mutex_);
  VERBENA_TRY(health_);
  const Ack ack{landed_};
  landed_.clear();
  lock.unlock();
  if (!ack.offers.empty()) connections_.send_on_return_path(encode(ack));
  std::vector<InFlight> landed;
  landed.reserve(ack.offers.size());
  for (const std::uint64_t number : ack.offers) {
    landed.push_back(std::move(in_flight_.extract(number).mapped()));
  }
  return landed;
}

std::uint64_t LanePool::payload_in_flight() const {
  std::uint64_t payload = 0;
  for (const auto& [number, entry] : in_flight_) payload += entry.tally.payload;
  return payload;
}

Expected<> LanePool::fetch(Worker& worker, const Offer& offer) {
  for (const Extent& extent : offer.extents) VERBENA_TRY(worker.fetcher.add(extent));
  const Fetcher::Read read = std::bind_front(&rdma::Reader::read, &worker.reader);
  while (!worker.fetcher.is_idle()) {
    VERBENA_TRY(worker.fetcher.start_reads(read));
    VERBENA_TRY(worker.reader.finish());
    VERBENA_TRY(worker.fetcher.land(worker.fetcher.reads_started()));
  }
  return {};
}

void LanePool::work(Worker& worker, bool is_spare) {
  const std::stop_token stop = stop_.get_token();
  std::unique_lock lock(mutex_);
  while (has_work_.wait(lock, stop, [&] { return !waiting_.empty(); }) && health_ &&
         !stop.stop_requested()) {
    if (is_spare && must_spare_a_core_ && must_spare_a_core_()) {
      lock.unlock();
      has_work_.notify_one();  // The call was meant for a lane that works.
      worker.waiter->wait({}, Clock::now() + kRest);
      lock.lock();
      continue;
    }
    const Offer& offer = *waiting_.front();
    waiting_.pop_front();
    lock.unlock();
    Expected<> outcome = guarded([&] { return fetch(worker, offer); });
    lock.lock();
    if (health_) health_ = std::move(outcome);
    landed_.push_back(offer.number);
    // Waking costs the lanes a core for a moment, so with plenty to do they report in batches.
    const bool is_due = !health_ || waiting_.size() < kMaxOffersInFlight / 2;
    lock.unlock();
    if (is_due) connections_.waiter().wake();
    lock.lock();
  }
}

}  // namespace verbena::migration
