#include "migration/transfer/lane.hpp"

#include "base/try.hpp"

namespace verbena::migration {

Expected<> Lane::expect_pushes(const rdma::Buffer& space) {
  push_space_ = space.bytes();
  for (std::size_t at = 0; at < push_space_.size(); at += kMaxPush) {
    ibv_sge piece{reinterpret_cast<std::uintptr_t>(&push_space_[at]), kMaxPush, space.lkey()};
    ibv_recv_wr request{.wr_id = at, .sg_list = &piece, .num_sge = 1};
    VERBENA_TRY(connection_.post(request));
  }
  return {};
}

Expected<> Lane::take(const Offer& offer) {
  if (is_idle()) last_advance_ = Clock::now();
  if (offer.way == Offer::Way::kPushed) {
    pushed_.push_back(&offer);
    return {};
  }
  for (const Extent& extent : offer.extents) VERBENA_TRY(fetcher_.add(extent));
  fetching_.push_back({offer.number, fetcher_.added()});
  return start_reads();
}

Expected<> Lane::start_reads() {
  const auto read = [this](auto... arguments) { return reader_.read(arguments...), Expected<>(); };
  VERBENA_TRY(fetcher_.start_reads(read));
  return reader_.post();
}

Expected<bool> Lane::advance(std::vector<std::uint64_t>& landed) {
  const auto progress = [&] { return std::pair(fetcher_.reads_landed(), landed.size()); };
  const auto before = progress();
  while (VERBENA_TRY(take_push(landed))) continue;
  if (!fetching_.empty()) {
    const std::uint64_t done = VERBENA_TRY(reader_.poll());
    // One offer at a time, so that the source hears of each, and the link gets more to do.
    VERBENA_TRY(fetcher_.land(done, fetching_.front().extents));
    if (fetcher_.stored() >= fetching_.front().extents) {
      landed.push_back(fetching_.front().offer);
      fetching_.pop_front();
    }
    VERBENA_TRY(start_reads());
  }
  const bool has_advanced = progress() != before;
  if (has_advanced || reader_.take_progress()) last_advance_ = Clock::now();
  return has_advanced || (!fetching_.empty() && fetcher_.stored() >= fetching_.front().extents);
}

Expected<bool> Lane::take_push(std::vector<std::uint64_t>& landed) {
  ibv_wc completion;
  if (pushed_.empty() ||
      VERBENA_TRY(connection_.poll(rdma::Queue::kReceive, {&completion, 1})).empty()) {
    return false;
  }
  VERBENA_TRY(connection_.check(completion));
  if (completion.opcode != IBV_WC_RECV) return violation("a push that is no SEND");
  const std::span<std::byte> bytes = push_space_.subspan(completion.wr_id, completion.byte_len);
  for (const Extent& extent : pushed_.front()->extents)
    VERBENA_TRY(fetcher_.deliver(extent, bytes));
  landed.push_back(pushed_.front()->number);
  pushed_.pop_front();
  return true;
}

// The first call only arms the queues, so that `advance` looks once more before it sleeps.
Expected<> Lane::wait(Time until) {
  if (is_idle()) return waiter_->wait({}, until), Expected<>();
  is_armed_ = !is_armed_;
  if (is_armed_) {
    connection_.clear_notifications();
    connection_.arm(rdma::Queue::kSend);
    if (!push_space_.empty()) connection_.arm(rdma::Queue::kReceive);
    return {};
  }
  const Time deadline = last_advance_ + timeout_;
  if (Clock::now() >= deadline) {
    return tl::unexpected(Failure(ErrorCode::kTimedOut, "no data arrived within the time-out",
                                  Cause::kConnectionFailed, "check the link"));
  }
  waiter_->wait(std::array{connection_.completion_fd()}, std::min(until, deadline));
  return {};
}

}  // namespace verbena::migration
