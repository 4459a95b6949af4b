#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <span>
#include <stop_token>
#include <thread>
#include <vector>

#include "cli/demo/walk.hpp"
#include "cli/settings.hpp"

namespace verbena::cli::demo {

constexpr const char* kRegionName = "workload";

// Threads that keep rewriting the start of a memory. Each checks a page before it rewrites it, so
// that running on never hides a wrong byte. It starts paused. One thread calls its methods.
class Workload {
 public:
  // `memory` is whole pages of the workload, and outlives it.
  Workload(std::span<std::byte> memory, const DemoCommand& settings);
  ~Workload();

  void resume();
  void pause();
  // As Source::throttle.
  void throttle(double share) { share_ = share; }
  [[nodiscard]] bool is_running() const { return running_; }
  // From the last `pause`, in whichever process, until every writer ran again. Waits for that.
  std::chrono::nanoseconds downtime();
  // As Source::collect_dirty, if the settings ask for Tracking::kBitmap.
  void collect_dirty(std::span<std::uint64_t> bitmap);

  // The rest is for when it is paused.
  void fill(const std::stop_token& cancel);
  [[nodiscard]] std::vector<std::byte> save() const;
  Result<> load(std::span<const std::byte> state);
  void spoil(Spoil harm);
  // Compares every byte with what the state implies.
  Result<> check();
  [[nodiscard]] std::uint64_t pages_rewritten() const;
  // The `count` longest times that a writer took to touch a page for the first time since `load`.
  // With the number of faults, those are the faults as the writers saw them.
  [[nodiscard]] Faults longest_touches(std::uint64_t count) const;

 private:
  using Clock = std::chrono::steady_clock;

  void serve(std::size_t writer, const std::stop_token& end);
  void rewrite_until_paused(std::size_t writer);
  void rewrite_next_page(std::size_t writer, const Walk& walk);
  void time_touch(std::size_t writer, std::uint64_t page);
  void check_page(std::uint64_t page, std::uint64_t generation);
  [[nodiscard]] std::byte* address_of(std::uint64_t page) const;

  const std::span<std::byte> memory_;
  const std::uint64_t pages_;
  const std::uint64_t dirty_pages_;
  const double pages_per_second_;
  const std::size_t system_page_size_;

  // Each writer owns its elements while it runs; the controlling thread owns the group in a pause.
  Steps steps_{};
  Steps timed_until_{};
  std::array<std::vector<Clock::duration>, kWriters> slow_touches_;
  std::uint64_t seed_;
  Clock::time_point paused_at_;

  std::vector<std::atomic<std::uint64_t>> dirty_log_;
  std::atomic<double> share_ = 1;
  static constexpr std::uint64_t kNoPage = ~std::uint64_t{0};
  std::atomic<std::uint64_t> wrong_page_ = kNoPage;

  std::mutex mutex_;  // Guards the members below; writers also read `running_` without it.
  std::condition_variable_any orders_;
  std::condition_variable answers_;
  std::atomic<bool> running_ = false;
  std::size_t active_writers_ = 0;
  Clock::time_point resumed_at_;

  std::vector<std::jthread> writers_;
};

}  // namespace verbena::cli::demo
