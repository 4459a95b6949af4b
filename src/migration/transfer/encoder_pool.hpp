#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <span>
#include <thread>
#include <vector>

#include "memory/safe_reader.hpp"
#include "migration/transfer/page_cipher.hpp"
#include "rdma/waiter.hpp"

namespace verbena::migration {

// The threads that encrypt offers' pages into staging. The migrating thread makes every call, and
// is woken as offers are done.
class EncoderPool {
 public:
  struct Job {
    Offer offer;
    // For each extent with a seal, in order: a copy of its bytes, or nothing if they are to be read
    // from the region. They are sealed to the extent's address.
    std::vector<std::span<const std::byte>> plain;
  };

  EncoderPool(const Key& key, const rdma::Waiter& owner, const memory::SafeReader& reader,
              std::span<const memory::Region> regions);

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
  // What one thread seals with.
  struct Tools {
    PageCipher cipher;
    std::vector<std::byte> plain;  // No peer can read it, as it could staging.
  };
  Result<> seal_all(Job& job, Tools& tools) const;
  void work(const std::stop_token& stop, Tools& tools);

  const rdma::Waiter& owner_;
  const memory::SafeReader& reader_;
  const std::span<const memory::Region> regions_;
  Tools owners_tools_;

  std::mutex mutex_;  // Guards the next two; a job that has been begun is its thread's.
  std::deque<Entry> entries_;
  std::size_t begun_ = 0;
  std::condition_variable_any has_work_;

  std::vector<std::jthread> threads_;
};

}  // namespace verbena::migration
