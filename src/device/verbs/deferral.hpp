#pragma once

// A system call or a packet costs far more than a short request. So a queue pair may put work off
// while the program is about to give it more. The work is done at the program's next post, or when
// it finds a completion queue empty or arms one. If it does none of these, a timer steps in.

#include <algorithm>
#include <memory>
#include <vector>

#include "device/os/mutex.hpp"
#include "device/os/reactor.hpp"
#include "device/os/waiting.hpp"

namespace verbena::device {

inline constexpr auto kLongestDeferral = std::chrono::milliseconds(1);

// Counts the queue pairs that have put work off, so that an exit can wait for their timers. That
// takes no lock, which the exiting thread might hold.
class Deferrals {
 public:
  struct End {
    void operator()(Deferrals* all) const noexcept { --all->count_; }
  };
  using One = std::unique_ptr<Deferrals, End>;

  One begin() { return ++count_, One(this); }
  void await_all() const {
    const auto deadline = Clock::now() + kLongestExit;
    wait_until([&] { return count_ == 0 || Clock::now() >= deadline; });
  }

 private:
  static constexpr auto kLongestExit = std::chrono::milliseconds(250);
  std::atomic<unsigned> count_ = 0;
};

// The queue pairs that have put work off, as a completion queue knows them. Any thread may use it.
class DeferredWork {
 public:
  class Debtor {
   public:
    virtual ~Debtor() = default;
    // Called with no lock held. It is no longer in that list.
    virtual void catch_up(const DeferredWork& list) = 0;
  };

  void add(std::weak_ptr<Debtor> debtor) {
    const std::scoped_lock lock(mutex_);
    if (debtors_.size() == debtors_.capacity()) {
      std::erase_if(debtors_, [](const auto& it) { return it.expired(); });
    }
    debtors_.push_back(std::move(debtor));
    has_any_ = true;
  }

  void catch_up() {
    while (has_any_.load(std::memory_order_relaxed)) {
      if (const std::shared_ptr<Debtor> debtor = take()) debtor->catch_up(*this);
    }
  }

 private:
  std::shared_ptr<Debtor> take() {
    const std::scoped_lock lock(mutex_);
    if (debtors_.empty()) return nullptr;
    std::shared_ptr<Debtor> debtor = debtors_.back().lock();
    debtors_.pop_back();
    has_any_.store(!debtors_.empty(), std::memory_order_relaxed);
    return debtor;
  }

  InlineMutex mutex_;  // Guards the rest, and comes after a queue pair's.
  std::vector<std::weak_ptr<Debtor>> debtors_;
  std::atomic<bool> has_any_ = false;
};

// Work that is put off in vain is delayed. Each chance to put work off earns a little less than it
// can save, and each such delay is paid for, so deferring never costs more than it earns.
class DeferralBudget {
 public:
  static constexpr Clock::duration kForAPacket = std::chrono::microseconds(2);
  static constexpr Clock::duration kForAPost = std::chrono::nanoseconds(500);

  explicit DeferralBudget(Clock::duration earning) : earning_(earning) {}

  // A chance that can save more than the usual counts as several.
  bool allows(int chances = 1) {
    credit_ = std::min(credit_ + chances * earning_, kMostCredit);
    return credit_ > Clock::duration();
  }

  void on_miss(Clock::duration delay) {
    credit_ -= std::clamp<Clock::duration>(delay, kChancesPerMiss * earning_, kLongestDeferral);
  }

 private:
  static constexpr int kChancesPerMiss = 32;
  // A busy host causes some misses that are not the program's.
  static constexpr Clock::duration kMostCredit = 4 * kLongestDeferral;

  const Clock::duration earning_;
  Clock::duration credit_ = -kChancesPerMiss * earning_;
};

// Recognises a program that posts short requests as fast as it can, without polling in between.
// Those then travel together. The first after a poll, or after any gap, never waits.
class PostingBurst {
 public:
  explicit PostingBurst(std::uint32_t queue_depth)
      : most_requests_(std::min(kMostRequests, queue_depth / 2)) {}

  // For each post. `polls` changes whenever the program polls the send queue's completions.
  bool may_hold(std::uint32_t polls, std::uint32_t requests, std::uint64_t bytes) {
    if (std::exchange(polls_, polls) != polls) was_long_ = std::exchange(streak_, 0) >= kLongStreak;
    streak_ = std::min(streak_ + 1, kLongStreak);
    if (streak_ < threshold() || bytes > kLongestRequest) return false;
    if (held_requests_ % kPostsPerLook == 0) {
      const Clock::time_point before = std::exchange(last_post_, Clock::now());
      if (last_post_ - before > kLongestGap) return false;
    }
    return budget_.allows() && (held_requests_ += requests) < most_requests_ &&
           (held_bytes_ += bytes) < kMostBytes;
  }

  // The time that this took is not the program's.
  void on_sent() {
    held_requests_ = held_bytes_ = 0;
    if (streak_ + 1 >= threshold()) last_post_ = Clock::now();
  }

  void on_timer() {
    if (held_requests_ == 0) return;
    if (const auto delay = Clock::now() - last_post_; delay > kLongestGap) budget_.on_miss(delay);
  }

 private:
  static constexpr std::uint32_t kLongStreak = 8;
  static constexpr std::uint32_t kMostRequests = 32;
  static constexpr std::uint64_t kMostBytes = 64 << 10;
  static constexpr std::uint64_t kLongestRequest = 8 << 10;
  static constexpr auto kLongestGap = std::chrono::microseconds(3);
  static constexpr std::uint32_t kPostsPerLook = 4;  // At the clock, which costs as much as a post.

  [[nodiscard]] std::uint32_t threshold() const { return was_long_ ? 2 : kLongStreak; }

  const std::uint32_t most_requests_;
  std::uint32_t polls_ = 0;
  std::uint32_t streak_ = 0;  // Posts since the last poll.
  bool was_long_ = false;     // The streak before it.
  Clock::time_point last_post_;
  std::uint64_t held_requests_ = 0;
  std::uint64_t held_bytes_ = 0;
  DeferralBudget budget_{DeferralBudget::kForAPost};
};

}  // namespace verbena::device
