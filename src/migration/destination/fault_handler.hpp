#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <thread>

#include "migration/destination/postcopy_stats.hpp"
#include "migration/transfer/page_cipher.hpp"
#include "session/connection_group.hpp"

namespace verbena::migration {

// The thread that fetches the pages for which the workload waits, on one link. It has the return
// path to itself. Where the source has given a key it reads a page at once; elsewhere it asks.
class FaultHandler {
 public:
  // `owner` is woken when it fails, and when no page is missing any more.
  static Result<std::unique_ptr<FaultHandler>> start(ConnectionGroup& connections,
                                                     const rdma::Waiter& owner,
                                                     std::span<const memory::Region> regions,
                                                     PostcopyStats& postcopy_stats,
                                                     std::chrono::milliseconds timeout,
                                                     bool is_committed);
  ~FaultHandler();

  // Before the commit, a failure lets missing pages read as zeros: the attempt is lost, and
  // `load_state` must get to return. False if that has happened.
  [[nodiscard]] bool commit();
  [[nodiscard]] Result<> health();

 private:
  using Spot = memory::Placer::Spot;
  // One READ; or, with no pages, the point at which an offer has landed.
  struct Fetch {
    Spot spot;
    rdma::RemoteAddress source;
    std::uint64_t offer = 0;
    std::optional<Seal> seal;
  };

  FaultHandler(rdma::MessageChannel& channel, rdma::Buffer slots,
               std::span<const memory::Region> regions, PostcopyStats& postcopy_stats);
  Result<> serve(const rdma::Waiter& owner, std::chrono::milliseconds timeout);
  Result<bool> step();
  void seek(const Spot& spot);
  void add_fetches(const Spot& spot, rdma::RemoteAddress source);
  Result<> take(const Message& message);
  Result<> take_keys(const RemoteKeys& keys);
  void start_reads();
  Result<bool> finish_reads();
  [[nodiscard]] std::span<std::byte> slot(std::uint64_t read, const Spot& spot) const;

  rdma::MessageChannel& channel_;
  const rdma::Buffer slots_;
  const std::span<const memory::Region> regions_;
  PostcopyStats& postcopy_stats_;

  // The thread's own.
  std::optional<PageCipher> cipher_;                                // If pages are encrypted.
  std::map<std::pair<std::uint32_t, std::uint64_t>, Extent> keys_;  // By region and last page.
  std::set<std::pair<std::uint32_t, std::uint64_t>> hinted_;
  std::vector<Spot> sought_;
  std::deque<Fetch> unstarted_;
  std::deque<Fetch> started_;
  std::uint64_t reads_started_ = 0;
  std::uint64_t reads_placed_ = 0;

  std::mutex mutex_;  // Guards the next two.
  bool is_committed_ = false;
  Result<> health_;

  std::stop_source stop_;
  std::unique_ptr<rdma::Waiter> waiter_;
  std::jthread thread_;
};

}  // namespace verbena::migration
