#include "rdma/reader.hpp"

#include <algorithm>
#include <array>

#include "base/try.hpp"

namespace verbena::rdma {
namespace {

// Large enough to run at full speed, and small enough that a slow link is seen to advance.
constexpr std::uint32_t kLargestRead = 1 << 20;
// Each completion costs a wake-up.
constexpr std::size_t kLeastPerCompletion = 256 << 10;

}  // namespace

Reader::Reader(Connection& connection)
    : connection_(connection),
      largest_read_(std::min(kLargestRead, connection.domain()->device().max_message)) {}

void Reader::read(std::span<std::byte> target, std::uint32_t lkey, RemoteAddress source) {
  if (requests_.size() > posted_) {
    Request& last = requests_.back();
    if (last.target.length + target.size() <= largest_read_ && last.target.lkey == lkey &&
        last.source.rkey == source.rkey &&
        last.target.addr + last.target.length == reinterpret_cast<std::uintptr_t>(target.data()) &&
        last.source.address + last.target.length == source.address) {
      last.target.length += static_cast<std::uint32_t>(target.size());
      target = {};
    }
  }
  while (!target.empty()) {
    const auto length = static_cast<std::uint32_t>(std::min(target.size(), largest_read_));
    requests_.push_back(
        {{reinterpret_cast<std::uintptr_t>(target.data()), length, lkey}, source, calls_});
    target = target.subspan(length);
    source.address += length;
  }
  requests_.back().calls_done = ++calls_;
}

Expected<> Reader::post() {
  std::array<ibv_send_wr, kDepth> list;
  const std::size_t count =
      std::min<std::size_t>(requests_.size(), connection_.send_depth()) - posted_;
  // READs complete in order, so one completion stands for all before it.
  std::size_t unsignalled = 0;
  for (std::size_t i = 0; i < count; ++i) {
    Request& request = requests_[posted_++];
    const bool is_last = i + 1 == count;
    const bool is_signalled =
        (unsignalled += request.target.length) >= kLeastPerCompletion || is_last;
    if (is_signalled) unsignalled = 0;
    list[i] = {.wr_id = completed_ + posted_,
               .next = is_last ? nullptr : &list[i + 1],
               .sg_list = &request.target,
               .num_sge = 1,
               .opcode = IBV_WR_RDMA_READ,
               .send_flags = is_signalled ? unsigned{IBV_SEND_SIGNALED} : 0U,
               .wr = {.rdma = {request.source.address, request.source.rkey}}};
  }
  return count != 0 ? connection_.post(list.front()) : Expected<>();
}

Expected<std::uint64_t> Reader::poll() {
  if (posted_ == 0) return calls_done_;
  std::array<ibv_wc, kDepth> space;
  for (const ibv_wc& completion : VERBENA_TRY(connection_.poll(Queue::kSend, space))) {
    VERBENA_TRY(connection_.check(completion));
    for (; completed_ < completion.wr_id; ++completed_, --posted_, requests_.pop_front()) {
      calls_done_ = requests_.front().calls_done;
    }
    has_progressed_ = true;
  }
  return calls_done_;
}

}  // namespace verbena::rdma
