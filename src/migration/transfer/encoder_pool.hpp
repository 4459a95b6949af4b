#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <span>
#include <thread>
#include <vector>

#include "memory/safe_reader.hpp"
#include "migration/transfer/page_codec.hpp"
#include "rdma/waiter.hpp"

namespace verbena::migration {

// The threads that encode offers' pages into staging. The migrating thread makes every call, and
// is woken as offers are done.
class EncoderPool {
 public:
  struct Job {
    Offer offer;
    std::uint32_t round = 0;
    // For each extent with data, in order: a copy of its bytes, or nothing if they are to be read
    // from the region.
    std::vector<std::span<const std::byte>> plain;
    std::span<std::byte>
        slot;  // They are encoded into it one after another, and get new addresses.
    bool compresses = false;
  };

  struct Result {
    Offer offer;
    std::size_t size = 0;     // Of what is in the slot.
    std::uint64_t tried = 0;  // The plain bytes that it tried to compress.
    Clock::duration took{};
  };

  static std::size_t suitable_count();

  EncoderPool(const std::optional<session::DataKey>& key, const rdma::Waiter& owner,
              const memory::SafeReader& reader, std::span<const memory::Region> regions);

  void submit(Job job);
  // If not, even the jobs that wait are not compressed.
  void allow_compression(bool is_allowed) { may_compress_ = is_allowed; }
  void set_effort(compression::Effort effort) { effort_ = effort; }
  // Offers come out in the order in which they went in.
  Expected<std::optional<Result>> take_encoded();
  // On the caller's thread, for an offer that a fault waits for.
  Expected<Result> encode_now(Job job);

 private:
  struct Entry {
    Job job;
    std::optional<Expected<Result>> outcome;
  };
  // What one thread encodes with.
  struct Tools {
    explicit Tools(const std::optional<session::DataKey>& key);

    std::unique_ptr<PageCodec> codec;
    std::unique_ptr<PageCodec> compressing_codec;
    std::vector<std::byte> plain;  // No peer can read it, as it could staging.
  };
  Expected<Result> encode_all(Job& job, Tools& tools) const;
  void work(const std::stop_token& stop, Tools& tools);

  const rdma::Waiter& owner_;
  const memory::SafeReader& reader_;
  const std::span<const memory::Region> regions_;
  Tools owners_tools_;
  std::atomic<bool> may_compress_ = true;
  std::atomic<compression::Effort> effort_ = compression::Effort::kThorough;

  std::mutex mutex_;  // Guards the next two; a job that has been begun is its thread's.
  std::deque<Entry> entries_;
  std::size_t begun_ = 0;
  std::condition_variable_any has_work_;

  std::vector<std::jthread> threads_;
};

}  // namespace verbena::migration
