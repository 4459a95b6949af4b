#pragma once

#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <thread>

#include "migration/destination/postcopy_stats.hpp"
#include "migration/transfer/fetcher.hpp"

namespace verbena::migration {

// The thread that fetches the pages for which the workload waits, on one group of connections. It
// has the return path to itself. Where the source has given an rkey it reads a page at once, and
// elsewhere it asks.
class FaultHandler {
 public:
  // The connections' waiter is woken when it fails, and when no page is missing any more.
  static Expected<std::unique_ptr<FaultHandler>> start(session::ConnectionGroup& connections,
                                                       std::span<const memory::Region> regions,
                                                       PostcopyStats& arrivals,
                                                       std::chrono::milliseconds timeout,
                                                       bool is_committed);
  ~FaultHandler();

  // Before the commit, a failure lets missing pages read as zeros: the attempt is lost, and
  // `load_state` must get to return. This fails if that has happened.
  [[nodiscard]] Expected<> commit();
  [[nodiscard]] Expected<> health();

 private:
  using Spot = memory::Placer::Spot;
  struct Unacknowledged {
    std::uint64_t offer = 0;
    std::uint64_t extents = 0;  // It has landed when the fetcher has stored so many.
  };

  FaultHandler(rdma::MessageChannel& channel, Fetcher fetcher,
               std::span<const memory::Region> regions, memory::Placer& placer)
      : channel_(channel), regions_(regions), placer_(placer), fetcher_(std::move(fetcher)) {}
  void run(const rdma::Waiter& owner, std::chrono::milliseconds timeout);
  Expected<> serve(const rdma::Waiter& owner, std::chrono::milliseconds timeout);
  Expected<bool> step();
  Expected<> seek(const Spot& spot);
  Expected<> take(Message& message);
  Expected<bool> fetch();

  rdma::MessageChannel& channel_;
  const std::span<const memory::Region> regions_;
  memory::Placer& placer_;

  // The thread's own.
  Fetcher fetcher_;
  std::map<std::pair<std::uint32_t, std::uint64_t>, Extent> rkeys_;  // By region and last page.
  std::vector<Spot> sought_;
  std::deque<Unacknowledged> unacknowledged_;

  std::mutex mutex_;  // Guards the next two.
  bool is_committed_ = false;
  Expected<> health_;

  std::stop_source stop_;
  std::unique_ptr<rdma::Waiter> waiter_;
  std::jthread thread_;
};

}  // namespace verbena::migration
