#include "migration/destination/fault_handler.hpp"

#include "base/thread.hpp"
#include "errors/guarded.hpp"
#include "migration/protocol/bounds.hpp"

namespace verbena::migration {
namespace {

using memory::PageRun;
using rdma::MessageChannel;

// Further keys are dropped, and their pages asked for.
constexpr std::size_t kMaxKeys = 1 << 18;
constexpr std::size_t kMaxRequests = 16;
constexpr std::size_t kMaxFetches = 1 << 14;

std::size_t slot_size() { return std::max<std::size_t>(kMaxSealed, memory::page_size()); }

}  // namespace

FaultHandler::FaultHandler(MessageChannel& channel, rdma::Buffer slots,
                           std::span<const memory::Region> regions, PostcopyStats& postcopy_stats)
    : channel_(channel),
      slots_(std::move(slots)),
      regions_(regions),
      postcopy_stats_(postcopy_stats) {}

Result<std::unique_ptr<FaultHandler>> FaultHandler::start(ConnectionGroup& connections,
                                                          const rdma::Waiter& owner,
                                                          std::span<const memory::Region> regions,
                                                          PostcopyStats& postcopy_stats,
                                                          std::chrono::milliseconds timeout,
                                                          bool is_committed) {
  auto slots = VERBENA_TRY(rdma::Buffer::create(
      *connections.domain(), MessageChannel::kMaxReads * slot_size(), rdma::Access::kLocal));
  std::unique_ptr<FaultHandler> fault_handler(
      new FaultHandler(connections.lend_return_path(), std::move(slots), regions, postcopy_stats));
  fault_handler->is_committed_ = is_committed;
  if (const std::optional<Key>& key = connections.page_key()) fault_handler->cipher_.emplace(*key);
  fault_handler->waiter_ = VERBENA_TRY(rdma::Waiter::create(fault_handler->stop_.get_token()));
  postcopy_stats.placer().listen([&waiter = *fault_handler->waiter_] { waiter.wake(); });
  fault_handler->thread_ = start_thread("verbena-pager", [&self = *fault_handler, &owner, timeout] {
    Result<> outcome = guarded([&] { return self.serve(owner, timeout); });
    const std::scoped_lock lock(self.mutex_);
    self.health_ = std::move(outcome);
    if (!self.health_ && !self.is_committed_) self.postcopy_stats_.placer().release();
    owner.wake();
  });
  return fault_handler;
}

FaultHandler::~FaultHandler() {
  postcopy_stats_.placer().listen(nullptr);
  stop_.request_stop();
}

bool FaultHandler::commit() {
  const std::scoped_lock lock(mutex_);
  return is_committed_ = health_.has_value();
}

Result<> FaultHandler::health() {
  const std::scoped_lock lock(mutex_);
  return health_;
}

Result<> FaultHandler::serve(const rdma::Waiter& owner, std::chrono::milliseconds timeout) {
  const std::array descriptors{postcopy_stats_.placer().fd(),
                               channel_.connection().completion_fd()};
  Time deadline = Time::max();
  while (!stop_.stop_requested()) {
    VERBENA_TRY(postcopy_stats_.placer().read_events());
    bool has_advanced = VERBENA_TRY(step());
    if (postcopy_stats_.placer().missing_pages() == 0) owner.wake();
    channel_.poll_and_arm();
    const bool has_news = VERBENA_TRY(step());
    has_advanced = has_advanced || has_news;

    const Time now = Clock::now();
    if (sought_.empty()) {
      deadline = Time::max();
    } else if (has_advanced || deadline == Time::max()) {
      deadline = now + timeout;
    } else if (now >= deadline) {
      return fail(ErrorCode::kTimedOut, "a page did not come within the time-out");
    }
    if (!has_news) waiter_->wait(descriptors, deadline);
  }
  return {};
}

// True if anything was done, after which the channel must be armed again.
Result<bool> FaultHandler::step() {
  bool has_acted = false;
  std::erase_if(sought_, [this](const Spot& spot) {
    return postcopy_stats_.placer().first_missing(spot).empty();
  });
  for (const Spot& spot : postcopy_stats_.placer().awaited()) {
    if (sought_.size() == kMaxRequests || std::ranges::find(sought_, spot) != sought_.end())
      continue;
    seek(spot);
    has_acted = true;
  }
  while (const auto bytes = channel_.receive()) {
    const Message message = VERBENA_TRY(decode(*bytes));
    VERBENA_TRY(take(message));
    has_acted = true;
  }
  const std::uint64_t started_before = reads_started_;
  start_reads();
  if (reads_started_ != started_before) channel_.poll();
  has_acted = VERBENA_TRY(finish_reads()) || has_acted || reads_started_ != started_before;
  VERBENA_TRY(channel_.health());
  return has_acted;
}

void FaultHandler::seek(const Spot& spot) {
  sought_.push_back(spot);
  const auto found = keys_.lower_bound({spot.area, spot.pages.end() - 1});
  const Extent* key = found != keys_.end() ? &found->second : nullptr;
  if (key == nullptr || key->region != spot.area || key->pages.first > spot.pages.first) {
    return channel_.send(encode(Request{{spot.area, spot.pages}}));
  }
  add_fetches(spot, {key->address + (spot.pages.first - key->pages.first) * memory::page_size(),
                     key->rkey});
}

void FaultHandler::add_fetches(const Spot& spot, rdma::RemoteAddress source) {
  const std::uint64_t most = slot_size() / memory::page_size();
  for (PageRun part{spot.pages.first, most}; part.first < spot.pages.end(); part.first += most) {
    unstarted_.push_back({{spot.area, part.within(spot.pages)}, source});
    source.address += slot_size();
  }
}

Result<> FaultHandler::take_keys(const RemoteKeys& keys) {
  for (const Extent& extent : keys.extents) {
    VERBENA_TRY(check_offered(regions_, extent, false));
    if (keys_.size() < kMaxKeys) keys_[{extent.region, extent.pages.end() - 1}] = extent;
  }
  return {};
}

Result<> FaultHandler::take(const Message& message) {
  if (const auto* keys = std::get_if<RemoteKeys>(&message); keys && !cipher_)
    return take_keys(*keys);
  const auto* offer = std::get_if<Offer>(&message);
  if (offer == nullptr) return violation("a message out of turn");
  for (const Extent& extent : offer->extents) {
    VERBENA_TRY(check_offered(regions_, extent, cipher_.has_value()));
    const Spot spot{extent.region, extent.pages};
    if (spot.pages.count > regions_[spot.area].granule_pages() || unstarted_.size() > kMaxFetches) {
      return violation("more pages than were asked for");
    }
    if (extent.kind == Extent::Kind::kZero) {
      VERBENA_TRY(postcopy_stats_.place_zeros(spot, PostcopyStats::Turn::kForAFault));
    } else if (!postcopy_stats_.placer().first_missing(spot).empty()) {
      add_fetches(spot, {extent.address, extent.rkey});
      unstarted_.back().seal = extent.seal;  // What is sealed fits one slot.
    }
  }
  if (unstarted_.size() > kMaxFetches) return violation("more offers than were asked for");
  unstarted_.push_back({.offer = offer->number});
  return {};
}

std::span<std::byte> FaultHandler::slot(std::uint64_t read, const Spot& spot) const {
  return slots_.bytes().subspan(read % MessageChannel::kMaxReads * slot_size(),
                                spot.pages.count * memory::page_size());
}

void FaultHandler::start_reads() {
  while (!unstarted_.empty() && reads_started_ - reads_placed_ < MessageChannel::kMaxReads) {
    const Fetch& fetch = started_.emplace_back(unstarted_.front());
    unstarted_.pop_front();
    if (fetch.spot.pages.empty()) continue;
    channel_.read(slot(reads_started_++, fetch.spot), slots_.lkey(), fetch.source);
  }
}

Result<bool> FaultHandler::finish_reads() {
  const std::size_t before = started_.size();
  for (; !started_.empty(); started_.pop_front()) {
    const Spot& spot = started_.front().spot;
    if (spot.pages.empty()) {
      channel_.send(encode(Ack{{started_.front().offer}}));
      continue;
    }
    if (reads_placed_ == channel_.reads_done()) break;
    const std::span<std::byte> bytes = slot(reads_placed_++, spot);
    if (cipher_) {
      const Extent extent{.region = spot.area, .pages = spot.pages, .seal = started_.front().seal};
      VERBENA_TRY(cipher_->open(extent, bytes, bytes));
    }
    VERBENA_TRY(postcopy_stats_.place(spot, bytes, PostcopyStats::Turn::kForAFault));
    // Only now, so that the waiting thread is not kept for it.
    if (hinted_.emplace(spot.area, spot.pages.first * memory::page_size() / kStretch).second) {
      channel_.send(encode(Hint{{spot.area, spot.pages}}));
    }
  }
  return started_.size() != before;
}

}  // namespace verbena::migration
