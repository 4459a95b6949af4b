#include "rdma/reader.hpp"

#include <algorithm>
#include <array>

#include "base/try.hpp"

namespace verbena::rdma {
namespace {

// Large enough to run at full speed, and small enough that a slow link is seen to advance.
constexpr std::uint32_t kLargestRead = 1 << 20;
// Each completion costs a wake-up, so they are only as frequent as the time-out needs.
constexpr int kCompletionsPerTimeout = 100;
constexpr std::size_t kLeastPerCompletion = 256 << 10;

}  // namespace

Reader::Reader(Connection& connection, const Waiter& waiter, std::chrono::milliseconds timeout)
    : connection_(connection),
      waiter_(waiter),
      timeout_(timeout),
      largest_read_(std::min(kLargestRead, connection.domain()->device().max_message)),
      longest_list_((connection.send_depth() + 1) / 2) {}

Expected<> Reader::read(std::span<std::byte> target, std::uint32_t lkey, RemoteAddress source) {
  if (!list_.empty() && target.size() + targets_.back().length <= largest_read_) {
    ibv_sge& last = targets_.back();
    const auto& remote = list_.back().wr.rdma;
    if (last.lkey == lkey && remote.rkey == source.rkey &&
        last.addr + last.length == reinterpret_cast<std::uintptr_t>(target.data()) &&
        remote.remote_addr + last.length == source.address) {
      last.length += static_cast<std::uint32_t>(target.size());
      return {};
    }
  }
  while (!target.empty()) {
    const std::size_t length = std::min(target.size(), largest_read_);
    targets_.push_back({.addr = reinterpret_cast<std::uintptr_t>(target.data()),
                        .length = static_cast<std::uint32_t>(length),
                        .lkey = lkey});
    list_.push_back({.num_sge = 1,
                     .opcode = IBV_WR_RDMA_READ,
                     .wr = {.rdma = {.remote_addr = source.address, .rkey = source.rkey}}});
    if (list_.size() == longest_list_) VERBENA_TRY(post_list());
    target = target.subspan(length);
    source.address += length;
  }
  return {};
}

Expected<> Reader::finish() {
  if (list_.empty()) return await_completed(posted_);
  std::size_t size = 0;
  for (const ibv_sge& target : targets_) size += target.length;
  const Time began = Clock::now();
  VERBENA_TRY(post_list());
  VERBENA_TRY(await_completed(posted_));
  const auto took = std::max<Clock::duration>(Clock::now() - began, std::chrono::milliseconds(1));
  bytes_per_completion_ = size * (timeout_ / kCompletionsPerTimeout / took);
  return {};
}

Expected<> Reader::post_list() {
  // READs complete in order, so one completion stands for all before it.
  std::size_t unsignalled = 0;
  for (std::size_t i = 0; i < list_.size(); ++i) {
    ibv_send_wr& request = list_[i];
    request.wr_id = ++posted_;
    request.sg_list = &targets_[i];
    request.next = i + 1 < list_.size() ? &list_[i + 1] : nullptr;
    unsignalled += targets_[i].length;
    if (request.next == nullptr ||
        unsignalled >= std::max(bytes_per_completion_, kLeastPerCompletion)) {
      request.send_flags = IBV_SEND_SIGNALED;
      unsignalled = 0;
    }
  }
  const std::uint64_t depth = connection_.send_depth();
  VERBENA_TRY(await_completed(posted_ - std::min(posted_, depth)));
  VERBENA_TRY(connection_.post(list_.front()));
  list_.clear();
  targets_.clear();
  return {};
}

Expected<> Reader::collect_completions() {
  std::array<ibv_wc, kDepth> space;
  const std::span<ibv_wc> completions = VERBENA_TRY(connection_.poll(Queue::kSend, space));
  for (const ibv_wc& completion : completions) {
    VERBENA_TRY(connection_.check(completion));
    completed_ = completion.wr_id;
  }
  return {};
}

Expected<> Reader::await_completed(std::uint64_t count) {
  Time deadline = Clock::now() + timeout_;
  bool is_armed = false;
  while (completed_ < count) {
    const std::uint64_t before = completed_;
    VERBENA_TRY(collect_completions());
    if (completed_ != before) {
      deadline = Clock::now() + timeout_;
    } else if (!is_armed) {
      connection_.clear_notifications();
      connection_.arm(Queue::kSend);
      is_armed = true;
    } else {
      VERBENA_TRY(waiter_.check_cancelled());
      if (Clock::now() >= deadline) {
        return tl::unexpected(Failure(ErrorCode::kTimedOut, "no data arrived within the time-out",
                                      Cause::kConnectionFailed, "check the link"));
      }
      waiter_.wait(std::array{connection_.completion_fd()}, deadline);
      is_armed = false;
    }
  }
  return {};
}

}  // namespace verbena::rdma
