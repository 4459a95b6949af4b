#include "cli/demo/workload.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <functional>
#include <random>

#include <fmt/format.h>

#include "base/big_endian.hpp"
#include "base/cores.hpp"
#include "base/thread.hpp"
#include "cli/demo/pattern.hpp"
#include "memory/postcopy/fault_times.hpp"

namespace verbena::cli::demo {
namespace {

using namespace std::chrono_literals;

struct SavedState {
  static constexpr std::uint16_t kVersion = 1;

  Be16 version;
  Be64 seed;
  Be64 paused_at;  // On the monotonic clock, which the processes of a host share.
  std::array<Be64, kWriters> steps;
};

// Calls `visit` with each number below `count`, on every core.
void in_parallel(std::uint64_t count, const std::function<void(std::uint64_t)>& visit) {
  constexpr std::uint64_t kBatch = 2048;
  std::atomic<std::uint64_t> next = 0;
  const auto work = [&] {
    for (std::uint64_t first = 0; (first = next.fetch_add(kBatch)) < count;) {
      for (std::uint64_t i = first; i < std::min(first + kBatch, count); ++i) visit(i);
    }
  };
  const auto threads = std::min<std::uint64_t>(usable_cores(), count / kBatch);
  std::vector<std::jthread> helpers;
  try {
    while (helpers.size() + 1 < threads) helpers.push_back(start_thread("demo-helper", work));
  } catch (const ThreadError&) {  // NOLINT(bugprone-empty-catch): fewer only take longer.
  }
  work();
}

}  // namespace

Workload::Workload(std::span<std::byte> memory, const DemoCommand& settings)
    : memory_(memory),
      pages_(memory.size() / kPageSize),
      dirty_pages_(settings.dirty_rate == 0 ? 0 : (settings.dirty_set + kPageSize - 1) / kPageSize),
      pages_per_second_(static_cast<double>(settings.dirty_rate) / kPageSize),
      system_page_size_(sysconf(_SC_PAGESIZE)),
      seed_(std::random_device()()),
      dirty_log_(settings.tracking == Tracking::kBitmap ? memory.size() / system_page_size_ / 64 + 1
                                                        : 0) {
  for (std::size_t writer = 0; writer < kWriters; ++writer) {
    writers_.push_back(start_thread(
        "demo-writer", [this, writer](const std::stop_token& end) { serve(writer, end); }));
  }
}

Workload::~Workload() { pause(); }

void Workload::resume() {
  {
    const std::scoped_lock lock(mutex_);
    running_ = true;
  }
  orders_.notify_all();
}

void Workload::pause() {
  paused_at_ = Clock::now();
  std::unique_lock lock(mutex_);
  running_ = false;
  orders_.notify_all();
  answers_.wait(lock, [this] { return active_writers_ == 0; });
}

std::chrono::nanoseconds Workload::downtime() {
  std::unique_lock lock(mutex_);
  answers_.wait(lock, [this] { return active_writers_ == kWriters; });
  return resumed_at_ - paused_at_;
}

void Workload::collect_dirty(std::span<std::uint64_t> bitmap) {
  for (std::size_t i = 0; i < std::min(bitmap.size(), dirty_log_.size()); ++i) {
    bitmap[i] = dirty_log_[i].exchange(0, std::memory_order_acquire);
  }
}

void Workload::fill(const std::stop_token& cancel) {
  in_parallel(pages_, [&](std::uint64_t page) {
    if (!cancel.stop_requested()) Pattern(seed_, page, 0).write(address_of(page));
  });
}

std::vector<std::byte> Workload::save() const {
  SavedState state{SavedState::kVersion, seed_, paused_at_.time_since_epoch().count()};
  std::ranges::copy(steps_, state.steps.begin());
  const std::span bytes = std::as_bytes(std::span(&state, 1));
  return {bytes.begin(), bytes.end()};
}

Result<> Workload::load(std::span<const std::byte> bytes) {
  SavedState state;
  if (bytes.size() == sizeof state) std::memcpy(&state, bytes.data(), sizeof state);
  if (state.version.value() != SavedState::kVersion) {
    return fail(ErrorCode::kRefused, "the sender is not this version of `verbena demo`");
  }
  seed_ = state.seed.value();
  paused_at_ = Clock::time_point(Clock::duration(state.paused_at.value()));
  std::ranges::transform(state.steps, steps_.begin(), &Be64::value);
  for (std::size_t writer = 0; writer < kWriters; ++writer) {
    timed_until_[writer] = steps_[writer] + Walk(writer, dirty_pages_).length();
  }
  return {};
}

void Workload::spoil(Spoil harm) {
  if (harm == Spoil::kDamaged) memory_.back() ^= std::byte{1};
  if (harm == Spoil::kStale) {
    // The page that the first writer rewrites next: a check at the end alone would miss it.
    const Walk walk(0, dirty_pages_);
    const std::uint64_t page = walk.page_at(steps_[0]);
    Pattern(seed_, page, walk.generation_at(steps_[0], steps_[0]) - 1).write(address_of(page));
  }
}

Result<> Workload::check() {
  for (std::size_t writer = 0; writer < kWriters; ++writer) {
    const Walk walk(writer, dirty_pages_);
    in_parallel(walk.length(), [&](std::uint64_t step) {
      check_page(walk.page_at(step), walk.generation_at(step, steps_[writer]));
    });
  }
  in_parallel(pages_ - dirty_pages_, [&](std::uint64_t i) { check_page(dirty_pages_ + i, 0); });
  if (wrong_page_ == kNoPage) return {};
  return fail(ErrorCode::kApplication,
              fmt::format("page {} of {} does not hold what the workload's state implies",
                          wrong_page_.load(), pages_));
}

std::uint64_t Workload::pages_rewritten() const {
  return std::accumulate(steps_.begin(), steps_.end(), std::uint64_t{0});
}

void Workload::serve(std::size_t writer, const std::stop_token& end) {
  std::unique_lock lock(mutex_);
  while (orders_.wait(lock, end, [this] { return running_.load(); })) {
    resumed_at_ = Clock::now();
    ++active_writers_;
    answers_.notify_all();
    lock.unlock();
    rewrite_until_paused(writer);
    lock.lock();
    --active_writers_;
    answers_.notify_all();
  }
}

void Workload::rewrite_until_paused(std::size_t writer) {
  const auto rest = [this](Clock::duration time) {
    std::unique_lock lock(mutex_);
    orders_.wait_for(lock, time, [this] { return !running_; });
  };
  const Walk walk(writer, dirty_pages_);
  if (walk.length() == 0) {
    while (running_) rest(1h);
    return;
  }
  const double full_rate =
      pages_per_second_ * static_cast<double>(walk.length()) / static_cast<double>(dirty_pages_);
  double owed = 1;
  for (Clock::time_point counted = Clock::now(); running_;) {
    for (; owed >= 1 && running_; --owed) rewrite_next_page(writer, walk);
    if (Clock::now() - counted < 1ms) rest(1ms);
    const Clock::time_point before = std::exchange(counted, Clock::now());
    const double rate = full_rate * share_;
    const double most_owed = std::max(rate / 20, 1.0);  // No long burst after having been starved.
    owed =
        std::min(owed + rate * std::chrono::duration<double>(counted - before).count(), most_owed);
  }
}

void Workload::rewrite_next_page(std::size_t writer, const Walk& walk) {
  const std::uint64_t step = steps_[writer]++;
  const std::uint64_t page = walk.page_at(step);
  const std::uint64_t generation = walk.generation_at(step, step);
  if (step < timed_until_[writer]) time_touch(writer, page);
  check_page(page, generation);
  Pattern(seed_, page, generation + 1).write(address_of(page));
  if (dirty_log_.empty()) return;
  // Logged after the write, so that a page copied half way through it is copied again.
  const std::uint64_t bit = page * kPageSize / system_page_size_;
  dirty_log_[bit / 64].fetch_or(std::uint64_t{1} << bit % 64, std::memory_order_release);
}

void Workload::time_touch(std::size_t writer, std::uint64_t page) {
  const Clock::time_point before = Clock::now();
  [[maybe_unused]] const std::byte first = *static_cast<volatile std::byte*>(address_of(page));
  if (const auto time = Clock::now() - before; time > 1us) slow_touches_[writer].push_back(time);
}

Faults Workload::longest_touches(std::uint64_t count) const {
  std::vector<Clock::duration> all;
  for (const auto& times : slow_touches_) all.insert(all.end(), times.begin(), times.end());
  std::ranges::sort(all, std::greater());
  memory::FaultTimes longest;
  for (std::size_t i = 0; i < std::min<std::uint64_t>(count, all.size()); ++i) longest.add(all[i]);
  return longest.summary();
}

void Workload::check_page(std::uint64_t page, std::uint64_t generation) {
  if (!Pattern(seed_, page, generation).matches(address_of(page))) wrong_page_ = page;
}

std::byte* Workload::address_of(std::uint64_t page) const { return &memory_[page * kPageSize]; }

}  // namespace verbena::cli::demo
