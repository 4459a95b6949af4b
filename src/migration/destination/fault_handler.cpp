#include "migration/destination/fault_handler.hpp"

#include <set>

#include "base/thread.hpp"
#include "errors/guarded.hpp"
#include "migration/destination/postcopy_sink.hpp"

namespace verbena::migration {
namespace {

using rdma::MessageChannel;

// Further rkeys are dropped, and their pages asked for.
constexpr std::size_t kMaxRkeys = 1 << 18;
constexpr std::size_t kMaxRequests = 16;
constexpr std::size_t kMaxFetches = 1 << 14;

class FaultSink final : public PageSink {
 public:
  FaultSink(MessageChannel& channel, PostcopyStats& arrivals)
      : channel_(channel), arrivals_(arrivals) {}

  Expected<> clear(const PageRange& zeros) override {
    return arrivals_.place_zeros({zeros.region, zeros.pages}, PostcopyStats::Turn::kForAFault);
  }

  memory::ByteRange first_wanted(const Part& part) override {
    return arrivals_.placer().first_missing(spot_of(part)).empty() ? memory::ByteRange()
                                                                   : part.bytes;
  }

  Expected<> store(const Part& part, std::span<std::byte> plain) override {
    VERBENA_TRY(arrivals_.place(spot_of(part), plain, PostcopyStats::Turn::kForAFault));
    // Only now, so that the waiting thread is not kept for it.
    if (hinted_.emplace(part.region, part.bytes.offset / kStretch).second) {
      channel_.send(encode(Hint{{part.region, spot_of(part).pages}}));
    }
    return {};
  }

 private:
  MessageChannel& channel_;
  PostcopyStats& arrivals_;
  std::set<std::pair<std::uint32_t, std::uint64_t>> hinted_;  // By region and stretch.
};

}  // namespace

Expected<std::unique_ptr<FaultHandler>> FaultHandler::start(session::ConnectionGroup& connections,
                                                            std::span<const memory::Region> regions,
                                                            PostcopyStats& arrivals,
                                                            std::chrono::milliseconds timeout,
                                                            bool is_committed) {
  MessageChannel& channel = connections.lend_return_path();
  Fetcher fetcher = VERBENA_TRY(
      Fetcher::create(connections, regions, {std::make_unique<FaultSink>(channel, arrivals)}));
  std::unique_ptr<FaultHandler> handler(
      new FaultHandler(channel, std::move(fetcher), regions, arrivals.placer()));
  handler->is_committed_ = is_committed;
  handler->waiter_ = VERBENA_TRY(rdma::Waiter::create(handler->stop_.get_token()));
  arrivals.placer().listen([&waiter = *handler->waiter_] { waiter.wake(); });
  handler->thread_ = start_thread(
      "verbena-faults",
      [&self = *handler, &owner = connections.waiter(), timeout] { self.run(owner, timeout); });
  return handler;
}

FaultHandler::~FaultHandler() {
  placer_.listen(nullptr);
  stop_.request_stop();
}

Expected<> FaultHandler::commit() {
  const std::scoped_lock lock(mutex_);
  is_committed_ = health_.has_value();
  return health_;
}

Expected<> FaultHandler::health() {
  const std::scoped_lock lock(mutex_);
  return health_;
}

void FaultHandler::run(const rdma::Waiter& owner, std::chrono::milliseconds timeout) {
  Expected<> outcome = guarded([&] { return serve(owner, timeout); });
  // The workload may be at stake, so even a garbled return path is worth making again.
  if (!outcome && outcome.error().cause == Cause::kProtocolViolation) {
    outcome.error().cause = Cause::kConnectionFailed;
  }
  const std::scoped_lock lock(mutex_);
  health_ = std::move(outcome);
  if (!health_ && !is_committed_) placer_.release();
  owner.wake();
}

Expected<> FaultHandler::serve(const rdma::Waiter& owner, std::chrono::milliseconds timeout) {
  const std::array descriptors{placer_.fd(), channel_.connection().completion_fd()};
  Time deadline = Time::max();
  while (!stop_.stop_requested()) {
    VERBENA_TRY(placer_.read_events());
    bool has_advanced = VERBENA_TRY(step());
    if (placer_.missing_pages() == 0) owner.wake();
    channel_.poll_and_arm();
    const bool has_news = VERBENA_TRY(step());
    has_advanced = has_advanced || has_news;

    const Time now = Clock::now();
    if (sought_.empty()) {
      deadline = Time::max();
    } else if (has_advanced || deadline == Time::max()) {
      deadline = now + timeout;
    } else if (now >= deadline) {
      return connection_failure("a page did not come within the time-out");
    }
    if (!has_news) waiter_->wait(descriptors, deadline);
  }
  return {};
}

// True if anything was done, after which the channel must be armed again.
Expected<bool> FaultHandler::step() {
  bool has_acted = false;
  std::erase_if(sought_, [this](const Spot& spot) { return placer_.first_missing(spot).empty(); });
  for (const Spot& spot : placer_.awaited()) {
    if (sought_.size() == kMaxRequests || std::ranges::find(sought_, spot) != sought_.end())
      continue;
    VERBENA_TRY(seek(spot));
    has_acted = true;
  }
  while (const auto bytes = channel_.receive()) {
    Message message = VERBENA_TRY(decode(*bytes));
    VERBENA_TRY(take(message));
    has_acted = true;
  }
  has_acted = VERBENA_TRY(fetch()) || has_acted;
  VERBENA_TRY(channel_.health());
  return has_acted;
}

Expected<> FaultHandler::seek(const Spot& spot) {
  sought_.push_back(spot);
  const auto found = rkeys_.lower_bound({spot.area, spot.pages.end() - 1});
  if (found == rkeys_.end() || found->second.region != spot.area ||
      found->second.pages.first > spot.pages.first) {
    channel_.send(encode(Request{{spot.area, spot.pages}}));
    return {};
  }
  const Extent& chunk = found->second;
  const std::uint64_t offset = (spot.pages.first - chunk.pages.first) * memory::page_size();
  return fetcher_.add(
      {Extent::Kind::kData, spot.area, spot.pages, chunk.address + offset, chunk.rkey});
}

Expected<> FaultHandler::take(Message& message) {
  if (const auto* keys = std::get_if<RemoteKeys>(&message); keys && fetcher_.codec().is_plain()) {
    for (const Extent& extent : keys->extents) {
      VERBENA_TRY(check_offered(regions_, extent, fetcher_.codec()));
      if (rkeys_.size() < kMaxRkeys) rkeys_[{extent.region, extent.pages.end() - 1}] = extent;
    }
    return {};
  }
  auto* offer = std::get_if<Offer>(&message);
  if (offer == nullptr || offer->way == Offer::Way::kPushed) return out_of_turn();
  if (fetcher_.added() - fetcher_.stored() + unacknowledged_.size() > kMaxFetches) {
    return violation("more offers than were asked for");
  }
  for (const Extent& extent : offer->extents) {
    VERBENA_TRY(check_offered(regions_, extent, fetcher_.codec()));
    if (extent.pages.count > regions_[extent.region].granule_pages()) {
      return violation("more pages than were asked for");
    }
    VERBENA_TRY(offer->way == Offer::Way::kEnclosed ? fetcher_.deliver(extent, offer->enclosed)
                                                    : fetcher_.add(extent));
  }
  channel_.count_as_payload(offer->enclosed.size());
  unacknowledged_.push_back({offer->number, fetcher_.added()});
  return {};
}

// True if anything was done.
Expected<bool> FaultHandler::fetch() {
  const auto progress = [this] {
    return std::tuple(fetcher_.reads_started(), fetcher_.reads_landed(), unacknowledged_.size());
  };
  const auto before = progress();
  const auto read = [this](auto... arguments) { return channel_.read(arguments...), Expected<>(); };
  VERBENA_TRY(fetcher_.start_reads(read, MessageChannel::kMaxReads));
  if (progress() != before) channel_.poll();
  VERBENA_TRY(fetcher_.land(channel_.reads_done(), fetcher_.added()));
  while (!unacknowledged_.empty() && unacknowledged_.front().extents <= fetcher_.stored()) {
    channel_.send(encode(Ack{{unacknowledged_.front().offer}}));
    unacknowledged_.pop_front();
  }
  return progress() != before;
}

}  // namespace verbena::migration
