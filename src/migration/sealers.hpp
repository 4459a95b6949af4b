#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <span>
#include <thread>
#include <vector>

#include "migration/page_cipher.hpp"
#include "rdma/waiter.hpp"

namespace verbena::migration {

// The threads that encrypt offers' pages into staging. The migrating thread makes every call, and
// is woken as offers are done.
class Sealers {
 public:
  struct Job {
    Offer offer;
    // For each extent with a seal, in order: its bytes. They are sealed to the extent's address.
    std::vector<std::span<const std::byte>> plain;
  };

  Sealers(const Key& key, const rdma::Waiter& owner);

  void submit(Job job);
  // Offers come out in the order in which they went in.
  Result<std::optional<Offer>> take_sealed();
  // On the caller's thread, for an offer that a fault waits for.
  Result<Offer> seal_now(Job job);

 private:
  struct Entry {
    Job job;
    std::optional<Result<>> outcome;
  };
  void work(const std::stop_token& stop, PageCipher& cipher);

  const rdma::Waiter& owner_;
  PageCipher owners_cipher_;

  std::mutex mutex_;  // Guards the next two; a job that has been begun is its thread's.
  std::deque<Entry> entries_;
  std::size_t begun_ = 0;
  std::condition_variable_any has_work_;

  std::vector<std::jthread> threads_;
};

}  // namespace verbena::migration
