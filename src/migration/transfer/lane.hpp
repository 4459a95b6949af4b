#pragma once

#include <deque>
#include <memory>

#include "migration/transfer/fetcher.hpp"
#include "rdma/reader.hpp"

namespace verbena::migration {

// One connection for bulk data, at the destination. It works on as many offers at once as it takes
// to keep its fetcher's window full. One thread uses it.
class Lane {
 public:
  // A wait fails when `waiter` is cancelled, or nothing has arrived for `timeout`.
  Lane(rdma::Connection& connection, std::unique_ptr<rdma::Waiter> waiter, Fetcher fetcher,
       std::chrono::milliseconds timeout)
      : connection_(connection),
        waiter_(std::move(waiter)),
        timeout_(timeout),
        reader_(connection),
        fetcher_(std::move(fetcher)) {}

  // Posts the receives for pushed offers. The memory outlives this.
  Expected<> expect_pushes(const rdma::Buffer& space);

  [[nodiscard]] const rdma::Waiter& waiter() const { return *waiter_; }
  [[nodiscard]] bool is_idle() const { return fetching_.empty() && pushed_.empty(); }
  [[nodiscard]] bool has_room() const { return fetcher_.has_room(); }
  // The offer has been checked, and stays where it is until it has landed.
  Expected<> take(const Offer& offer);
  // Does what it can without waiting, and adds the numbers of the offers that have landed. False if
  // there was nothing to do.
  Expected<bool> advance(std::vector<std::uint64_t>& landed);
  // Until there may be, the waiter is woken, or `until` has passed.
  Expected<> wait(Time until);

 private:
  struct Fetching {
    std::uint64_t offer = 0;
    std::uint64_t extents = 0;  // It has landed when the fetcher has stored so many.
  };

  Expected<> start_reads();
  Expected<bool> take_push(std::vector<std::uint64_t>& landed);

  rdma::Connection& connection_;
  std::unique_ptr<rdma::Waiter> waiter_;
  std::chrono::milliseconds timeout_;
  rdma::Reader reader_;
  Fetcher fetcher_;
  std::deque<Fetching> fetching_;
  std::deque<const Offer*> pushed_;
  std::span<std::byte> push_space_;
  Time last_advance_;
  bool is_armed_ = false;
};

}  // namespace verbena::migration
