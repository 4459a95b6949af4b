#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "rdma/connection.hpp"

namespace verbena::rdma {

struct RemoteAddress {
  std::uint64_t address = 0;
  std::uint32_t rkey = 0;
};

// Issues READs on a connection in lists, as many at once as its send queue holds. It belongs to one
// thread, and is of no use after a failure.
class Reader {
 public:
  static constexpr std::uint32_t kDepth = 256;

  // A wait fails when `waiter` is cancelled, or nothing has completed for `timeout`. At the last
  // list's speed, something does a hundred times as often.
  Reader(Connection& connection, const Waiter& waiter, std::chrono::milliseconds timeout);

  // The bytes are in `target` only after `finish`. A READ that goes on from the last joins it.
  Expected<> read(std::span<std::byte> target, std::uint32_t lkey, RemoteAddress source);
  Expected<> finish();

 private:
  Expected<> post_list();
  Expected<> collect_completions();
  Expected<> await_completed(std::uint64_t count);

  Connection& connection_;
  const Waiter& waiter_;
  const std::chrono::milliseconds timeout_;
  const std::size_t largest_read_;
  const std::size_t longest_list_;
  std::vector<ibv_send_wr> list_;  // Not yet posted; `targets_` runs parallel to it.
  std::vector<ibv_sge> targets_;
  std::uint64_t posted_ = 0;
  std::uint64_t completed_ = 0;
  std::size_t bytes_per_completion_ = 0;  // By the speed of the last list.
};

}  // namespace verbena::rdma
