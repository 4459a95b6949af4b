#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <stop_token>
#include <thread>
#include <vector>

#include "migration/transfer/fetcher.hpp"
#include "rdma/reader.hpp"
#include "session/connection_group.hpp"
#include "stats/stats.hpp"

namespace verbena::migration {

// The threads that fetch offers, one for each of the session's lanes. Whichever is free takes the
// next offer. The migrating thread makes every call, and is woken as offers land.
class LanePool {
 public:
  struct InFlight {
    Offer offer;
    Tally tally;
  };

  // While `must_spare_a_core` holds, which any thread may ask, fewer lanes than cores take offers.
  // A page fault would otherwise wait for the scheduler to take a core from a lane.
  LanePool(session::ConnectionGroup& connections, std::span<const memory::Region> regions,
           std::function<bool()> must_spare_a_core = {})
      : connections_(connections),
        regions_(regions),
        must_spare_a_core_(std::move(must_spare_a_core)) {}
  LanePool(const LanePool&) = delete;
  LanePool& operator=(const LanePool&) = delete;
  ~LanePool();

  // How many lanes suit this host.
  static std::uint8_t suitable_count(bool for_postcopy);

  Expected<> start(std::chrono::milliseconds timeout,
                   const std::function<Expected<std::unique_ptr<PageSink>>()>& make_sink);
  // Fails unless the peer may make this offer now.
  [[nodiscard]] Expected<> check(const Offer& offer) const;
  // For an offer that has passed that. It may leave out pages that need no work.
  void submit(Offer offer, const Tally& tally);
  // Tells the source which offers have landed since the last call, and returns them; or a lane's
  // failure.
  Expected<std::vector<InFlight>> acknowledge_landed();

  [[nodiscard]] const PageCodec& codec() const { return *codec_; }
  [[nodiscard]] bool is_idle() const { return in_flight_.empty(); }
  [[nodiscard]] std::uint64_t payload_in_flight() const;

 private:
  static constexpr std::chrono::milliseconds kRest{4};
  struct Worker {
    std::unique_ptr<rdma::Waiter> waiter;
    rdma::Reader reader;
    Fetcher fetcher;
  };
  static Expected<> fetch(Worker& worker, const Offer& offer);
  void work(Worker& worker, bool is_spare);

  session::ConnectionGroup& connections_;
  const std::span<const memory::Region> regions_;
  const std::unique_ptr<const PageCodec> codec_ = PageCodec::create(connections_.data_key());
  const std::function<bool()> must_spare_a_core_;
  std::map<std::uint64_t, InFlight> in_flight_;  // A lane reads its offer here until it has landed.

  std::mutex mutex_;  // Guards the next three.
  std::deque<const Offer*> waiting_;
  std::vector<std::uint64_t> landed_;
  Expected<> health_;
  std::condition_variable_any has_work_;

  std::stop_source stop_;
  std::deque<Worker> workers_;
  std::vector<std::jthread> threads_;
};

}  // namespace verbena::migration
