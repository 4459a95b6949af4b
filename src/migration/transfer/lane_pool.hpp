#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <stop_token>
#include <thread>
#include <vector>

#include "rdma/reader.hpp"
#include "session/connection_group.hpp"

namespace verbena::migration {

// One thread's way of putting an offer's pages in place.
class Lane {
 public:
  // Small enough to stay in the cache between the READ and the copy out.
  static constexpr std::size_t kStagingSize = 512 << 10;

  virtual ~Lane() = default;
  virtual Result<> land(const Offer& offer, rdma::Reader& reader) = 0;
};

// The threads that land offers, one for each of the session's lanes. Whichever is free takes the
// next offer. The migrating thread makes every call, and is woken as offers land.
class LanePool {
 public:
  // While `must_spare_a_core` holds, which any thread may ask, fewer lanes than cores take offers.
  LanePool(ConnectionGroup& connections, const rdma::Waiter& owner,
           std::function<bool()> must_spare_a_core = {})
      : connections_(connections),
        owner_(owner),
        must_spare_a_core_(std::move(must_spare_a_core)) {}
  LanePool(const LanePool&) = delete;
  LanePool& operator=(const LanePool&) = delete;
  ~LanePool();

  // How many lanes suit this host.
  static std::uint8_t suitable_count(bool for_postcopy);

  Result<> start(std::chrono::milliseconds timeout,
                 const std::function<Result<std::unique_ptr<Lane>>()>& make_lane);
  // Every extent must lie within its region.
  void submit(Offer offer);
  // Tells the source which offers have landed since the last call, and returns their numbers; or
  // a lane's failure.
  Result<std::vector<std::uint64_t>> acknowledge_landed();

 private:
  static constexpr std::chrono::milliseconds kRest{4};
  struct Worker {
    std::unique_ptr<rdma::Waiter> waiter;
    rdma::Reader reader;
    std::unique_ptr<Lane> lane;
  };
  void work(Worker& worker, bool is_spare);

  ConnectionGroup& connections_;
  const rdma::Waiter& owner_;
  const std::function<bool()> must_spare_a_core_;

  std::mutex mutex_;  // Guards the next three.
  std::deque<Offer> waiting_;
  std::vector<std::uint64_t> landed_;
  Result<> health_;
  std::condition_variable_any has_work_;

  std::stop_source stop_;
  std::deque<Worker> workers_;
  std::vector<std::jthread> threads_;
};

}  // namespace verbena::migration
