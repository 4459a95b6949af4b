#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <mutex>

#include "device/stream/link/link.hpp"

namespace verbena::device {

// The few links that lately fed a completion queue. A program that polls the queue reads them
// itself, and so waits for no worker to wake. All other links wake a worker as usual.
class PolledSources {
 public:
  // From any thread, under any lock.
  void note(const std::shared_ptr<Link>& link) {
    for (const auto& member : members_) {
      if (member.load(std::memory_order_relaxed) == link.get()) return;
    }
    const std::scoped_lock lock(newcomer_mutex_);
    newcomer_ = link;
    has_newcomer_ = true;
  }

  // Does nothing while another thread is at it.
  void for_each(void (Link::*action)()) {
    if (is_visited_.exchange(true, std::memory_order_acquire)) return;
    if (has_newcomer_.load(std::memory_order_relaxed)) admit_newcomer();
    for (std::size_t i = 0; i < places_used_; ++i) {
      if (!links_[i]) continue;
      if (links_[i]->is_closed() || links_[i]->is_inherited()) {
        place(i, nullptr);
      } else {
        (links_[i].get()->*action)();
      }
    }
    is_visited_.store(false, std::memory_order_release);
  }

  // Once nobody polls any more.
  void clear() {
    links_ = {};
    const std::scoped_lock lock(newcomer_mutex_);
    newcomer_.reset();
  }

 private:
  static constexpr std::size_t kCapacity = 16;

  void admit_newcomer() {
    std::unique_lock lock(newcomer_mutex_);
    std::shared_ptr<Link> link = std::move(newcomer_);
    has_newcomer_ = false;
    lock.unlock();
    if (std::ranges::find(links_, link) != links_.end()) return;
    const std::size_t free = std::ranges::find(links_, nullptr) - links_.begin();
    place(free < kCapacity ? free : evictions_++ % kCapacity, std::move(link));
  }

  void place(std::size_t index, std::shared_ptr<Link> link) {
    members_[index].store(link.get(), std::memory_order_relaxed);
    links_[index] = std::move(link);
    places_used_ = std::max(places_used_, index + 1);
  }

  std::atomic<bool> is_visited_ = false;  // The thread that set it writes this group.
  std::array<std::shared_ptr<Link>, kCapacity> links_;
  std::array<std::atomic<const Link*>, kCapacity> members_{};
  std::size_t places_used_ = 0;
  std::size_t evictions_ = 0;

  std::mutex newcomer_mutex_;
  std::shared_ptr<Link> newcomer_;
  std::atomic<bool> has_newcomer_ = false;
};

}  // namespace verbena::device
