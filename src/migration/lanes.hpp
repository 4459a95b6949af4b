#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <span>
#include <stop_token>
#include <thread>
#include <vector>

#include "memory/region.hpp"
#include "migration/messages.hpp"
#include "rdma/chunks.hpp"
#include "rdma/connection.hpp"

namespace verbena::migration {

// The threads that put offered pages in place, one for each lane's connection. Whichever is free
// takes the next offer. The migrating thread makes every call, and is woken as offers land.
class Lanes {
 public:
  Lanes(const rdma::Domain& domain, std::span<const memory::Region> regions,
        const rdma::Waiter& owner);
  Lanes(const Lanes&) = delete;
  Lanes& operator=(const Lanes&) = delete;
  ~Lanes();

  // How many lanes suit this host.
  static std::uint8_t suitable_count();

  Result<> register_all();
  // The connection outlives the lanes.
  Result<> start(rdma::Connection& connection, std::chrono::milliseconds timeout);
  // Every extent must lie within its region. Those of zeros are cleared.
  void submit(Offer offer);
  // The numbers of the offers that have landed since the last call, or a lane's failure.
  Result<std::vector<std::uint64_t>> take_landed();

 private:
  class Lane;
  void work(Lane& lane);

  const rdma::Domain& domain_;
  const std::span<const memory::Region> regions_;
  const rdma::Waiter& owner_;
  std::deque<rdma::Chunks> chunks_;  // One for each region.

  std::mutex mutex_;  // Guards the next three.
  std::deque<Offer> waiting_;
  std::vector<std::uint64_t> landed_;
  Result<> health_;
  std::condition_variable_any has_work_;

  std::stop_source stop_;
  std::vector<std::unique_ptr<Lane>> lanes_;
  std::vector<std::jthread> threads_;
};

}  // namespace verbena::migration
