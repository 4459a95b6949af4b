#pragma once

// How a thread that waits for a completion does the provider's work itself, and so saves a wake-up.

#include <algorithm>
#include <array>
#include <atomic>
#include <memory>
#include <mutex>

namespace verbena::device {

// A provider's input, such as a link. Both calls come with no lock held, and return false once the
// source has ended.
class PollSource {
 public:
  virtual ~PollSource() = default;
  // Handles what has arrived. The source need wake no worker while these calls keep coming.
  virtual bool poll() = 0;
  // The program is about to sleep.
  virtual bool stop_polling() = 0;
};

// The few sources that lately fed a completion queue. All others wake a worker as usual.
class PolledSources {
 public:
  // From any thread, under any lock. A template, since converting the pointer would count it.
  template <class Source>
  void note(const std::shared_ptr<Source>& source) {
    for (const auto& member : members_) {
      if (member.load(std::memory_order_relaxed) == source.get()) return;
    }
    const std::scoped_lock lock(newcomer_mutex_);
    newcomer_ = source;
    has_newcomer_ = true;
  }

  // Does nothing while another thread is at it.
  void for_each(bool (PollSource::*action)()) {
    if (is_visited_.exchange(true, std::memory_order_acquire)) return;
    if (has_newcomer_.load(std::memory_order_relaxed)) admit_newcomer();
    for (std::size_t i = 0; i < places_used_; ++i) {
      if (sources_[i] && !(sources_[i].get()->*action)()) place(i, nullptr);
    }
    is_visited_.store(false, std::memory_order_release);
  }

  // Once nobody polls any more.
  void clear() {
    sources_ = {};
    const std::scoped_lock lock(newcomer_mutex_);
    newcomer_.reset();
  }

 private:
  static constexpr std::size_t kCapacity = 16;

  void admit_newcomer() {
    std::unique_lock lock(newcomer_mutex_);
    std::shared_ptr<PollSource> source = std::move(newcomer_);
    has_newcomer_ = false;
    lock.unlock();
    if (std::ranges::find(sources_, source) != sources_.end()) return;
    const std::size_t free = std::ranges::find(sources_, nullptr) - sources_.begin();
    place(free < kCapacity ? free : evictions_++ % kCapacity, std::move(source));
  }

  void place(std::size_t index, std::shared_ptr<PollSource> source) {
    members_[index].store(source.get(), std::memory_order_relaxed);
    sources_[index] = std::move(source);
    places_used_ = std::max(places_used_, index + 1);
  }

  std::atomic<bool> is_visited_ = false;  // The thread that set it writes this group.
  std::array<std::shared_ptr<PollSource>, kCapacity> sources_;
  std::array<std::atomic<const PollSource*>, kCapacity> members_{};
  std::size_t places_used_ = 0;
  std::size_t evictions_ = 0;

  std::mutex newcomer_mutex_;
  std::shared_ptr<PollSource> newcomer_;
  std::atomic<bool> has_newcomer_ = false;
};

// Decides whether a thread that arms a completion queue first watches it for a moment. That pays if
// the thread would only go to sleep, and is soon answered; otherwise it delays the program's other
// work. So it goes on only while nearly every watch sees a completion.
class SpinPolicy {
 public:
  bool should_spin() {
    if (pause_ == 0) return true;
    --pause_;
    return false;
  }

  void note(bool saw_completion) {
    credit_ = saw_completion ? std::min(credit_ + 1, kMostCredit) : credit_ - kCostOfMiss;
    if (credit_ == kMostCredit) next_pause_ = kFirstPause;
    if (credit_ >= 0) return;
    credit_ = 0;
    pause_ = next_pause_;
    next_pause_ = std::min(2 * next_pause_, kLongestPause);
  }

 private:
  static constexpr int kCostOfMiss = 8;
  static constexpr int kMostCredit = 8 * kCostOfMiss;
  static constexpr int kFirstPause = 32;
  static constexpr int kLongestPause = 4096;

  int credit_ = 0;
  int pause_ = kFirstPause;
  int next_pause_ = kFirstPause;
};

}  // namespace verbena::device
