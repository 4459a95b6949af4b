#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <span>
#include <utility>

#include "rdma/connection.hpp"

namespace verbena::rdma {

struct RemoteAddress {
  std::uint64_t address = 0;
  std::uint32_t rkey = 0;
};

// Issues READs on a connection in lists, as many at once as its send queue holds. It never waits.
// It belongs to one thread, and is of no use after a failure.
class Reader {
 public:
  static constexpr std::uint32_t kDepth = 256;

  explicit Reader(Connection& connection);

  // It begins with a later `post`. A READ that goes on from the last joins it.
  void read(std::span<std::byte> target, std::uint32_t lkey, RemoteAddress source);
  Expected<> post();
  // How many calls of `read` have their bytes in place. They end in order.
  Expected<std::uint64_t> poll();
  // Whether anything has completed since the last call, if only a part of a long one.
  bool take_progress() { return std::exchange(has_progressed_, false); }

 private:
  struct Request {
    ibv_sge target;
    RemoteAddress source;
    std::uint64_t calls_done = 0;  // Once it has completed.
  };

  Connection& connection_;
  const std::size_t largest_read_;
  std::deque<Request> requests_;  // Those that have not completed. The first are posted.
  std::size_t posted_ = 0;
  std::uint64_t completed_ = 0;
  std::uint64_t calls_ = 0;
  std::uint64_t calls_done_ = 0;
  bool has_progressed_ = false;
};

}  // namespace verbena::rdma
