#include "migration/transfer/lane_pool.hpp"

#include <algorithm>

#include "base/cores.hpp"
#include "base/thread.hpp"
#include "base/try.hpp"
#include "errors/guarded.hpp"
#include "migration/transfer/region_sink.hpp"

namespace verbena::migration {

LanePool::LanePool(session::ConnectionGroup& connections, std::span<const memory::Region> regions,
                   std::function<bool()> must_spare_a_core)
    : connections_(connections),
      regions_(regions.begin(), regions.end()),
      must_spare_a_core_(std::move(must_spare_a_core)) {
  regions_.emplace_back();
}

LanePool::~LanePool() { stop_.request_stop(); }

// With two, one keeps the link busy while the other is between offers. In postcopy they share the
// cores with the workload, which is at risk until they are done, so they claim a larger part.
std::uint8_t LanePool::suitable_count(bool for_postcopy) {
  const std::size_t wanted = usable_cores() * (for_postcopy ? 2 : 1);
  return static_cast<std::uint8_t>(std::clamp<std::size_t>(wanted, 2, kMaxLanes));
}

// Within a host, the copy would cost more than the round trip.
std::uint8_t LanePool::suitable_pushes(const session::ConnectionGroup& connections) {
  if (connections.control().is_local()) return 0;
  return static_cast<std::uint8_t>(std::min<std::uint64_t>(
      connections.domain()->room_to_grow() / kMaxPush, session::kMaxLaneSends));
}

Expected<> LanePool::start(std::chrono::milliseconds timeout, std::uint8_t pushes,
                           const std::function<Expected<std::unique_ptr<PageSink>>()>& make_sink) {
  const rdma::ProtectionDomain& domain = *connections_.domain();
  if (codec_->is_plain() && !domain.device().pins) {
    state_registrations_.emplace(domain, rdma::Access::kLocal);
  }
  const std::uint64_t growth =
      connections_.control().is_local() ? 0 : std::min(domain.room_to_grow(), kLargestWindows);
  for (const auto& connection : connections_.lanes()) {
    Fetcher::Sinks sinks{VERBENA_TRY(make_sink()),
                         std::make_unique<RegionSink>(
                             regions_, state_registrations_ ? &*state_registrations_ : nullptr)};
    Fetcher fetcher = VERBENA_TRY(Fetcher::create(connections_, regions_, std::move(sinks),
                                                  growth / connections_.lanes().size()));
    auto waiter = VERBENA_TRY(rdma::Waiter::create(stop_.get_token()));
    lanes_.emplace_back(*connection, std::move(waiter), std::move(fetcher), timeout);
  }
  if (pushes != 0) {
    push_space_ = VERBENA_TRY(
        rdma::Buffer::create(domain, std::size_t{pushes} * kMaxPush, rdma::Access::kLocal));
    VERBENA_TRY(lanes_.front().expect_pushes(*push_space_));
    pushes_left_ = pushes;
  }
  for (Lane& lane : lanes_) {
    const bool is_spare = threads_.size() + 1 >= std::max<std::size_t>(usable_cores(), 2);
    threads_.push_back(
        start_thread("verbena-lane", [this, &lane, is_spare] { run(lane, is_spare); }));
  }
  return {};
}

Expected<> LanePool::check(const Offer& offer) const {
  if (in_flight_.size() == kMaxOffersInFlight || in_flight_.contains(offer.number) ||
      offer.way == Offer::Way::kEnclosed ||
      (offer.way == Offer::Way::kPushed && pushes_left_ == 0)) {
    return violation("an offer out of turn");
  }
  for (const Extent& extent : offer.extents) VERBENA_TRY(check_offered(regions_, extent, *codec_));
  return {};
}

void LanePool::submit(Offer offer, const Tally& tally) {
  InFlight& entry = in_flight_[offer.number];
  entry = {std::move(offer), tally};
  const Lane* taker = nullptr;
  {
    const std::scoped_lock lock(mutex_);
    if (entry.offer.way == Offer::Way::kPushed) {
      --pushes_left_;
      pushed_.push_back(&entry.offer);
      taker = &lanes_.front();
    } else {
      waiting_.push_back(&entry.offer);
      if (!with_room_.empty()) taker = with_room_.front();
    }
    std::erase(with_room_, taker);
  }
  if (taker != nullptr) taker->waiter().wake();
}

Expected<std::vector<LanePool::InFlight>> LanePool::acknowledge_landed() {
  std::unique_lock lock(mutex_);
  VERBENA_TRY(health_);
  const Ack ack{std::exchange(landed_, {})};
  lock.unlock();
  if (!ack.offers.empty()) connections_.send_on_return_path(encode(ack));
  std::vector<InFlight> landed;
  landed.reserve(ack.offers.size());
  for (const std::uint64_t number : ack.offers) {
    landed.push_back(std::move(in_flight_.extract(number).mapped()));
  }
  return landed;
}

std::uint64_t LanePool::sum_in_flight(std::uint64_t Tally::* field) const {
  std::uint64_t sum = 0;
  for (const auto& [number, entry] : in_flight_) sum += entry.tally.*field;
  return sum;
}

const Offer* LanePool::next_for(Lane& lane, bool wants_any) {
  const std::scoped_lock lock(mutex_);
  std::erase(with_room_, &lane);
  std::deque<const Offer*>& queue =
      &lane == &lanes_.front() && !pushed_.empty() ? pushed_ : waiting_;
  const Offer* offer = nullptr;
  if (!queue.empty() && (wants_any || &queue == &pushed_)) {
    offer = queue.front();
    queue.pop_front();
  } else if (wants_any) {
    with_room_.insert(lane.is_idle() ? with_room_.begin() : with_room_.end(), &lane);
  }
  // This lane may have been woken for an offer that it does not take.
  if (!waiting_.empty() && !with_room_.empty()) {
    with_room_.front()->waiter().wake();
    with_room_.pop_front();
  }
  return offer;
}

void LanePool::report(std::vector<std::uint64_t>& landed) {
  if (landed.empty()) return;
  std::unique_lock lock(mutex_);
  landed_.insert(landed_.end(), landed.begin(), landed.end());
  landed.clear();
  // Waking costs the lanes a core for a moment, so with plenty to do they report in batches.
  const bool is_due = waiting_.size() < kMaxOffersInFlight / 2;
  lock.unlock();
  if (is_due) connections_.waiter().wake();
}

Expected<> LanePool::work(Lane& lane, bool is_spare) {
  std::vector<std::uint64_t> landed;
  while (!stop_.stop_requested()) {
    const bool rests = is_spare && must_spare_a_core_ && must_spare_a_core_();
    const Offer* offer = next_for(lane, !rests && lane.has_room());
    if (offer != nullptr) VERBENA_TRY(lane.take(*offer));
    const bool has_advanced = VERBENA_TRY(lane.advance(landed));
    report(landed);
    if (offer == nullptr && !has_advanced) {
      VERBENA_TRY(lane.wait(rests ? Clock::now() + kRest : Time::max()));
    }
  }
  return {};
}

void LanePool::run(Lane& lane, bool is_spare) {
  Expected<> outcome = guarded([&] { return work(lane, is_spare); });
  const std::scoped_lock lock(mutex_);
  if (health_) health_ = std::move(outcome);
  if (!health_) connections_.waiter().wake();
}

}  // namespace verbena::migration
