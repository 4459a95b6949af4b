#pragma once

#include <sys/eventfd.h>
#include <sys/uio.h>

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <vector>

#include "device/os/descriptors.hpp"
#include "device/os/diagnostics.hpp"
#include "device/os/errors.hpp"

namespace verbena::device {

// Events for the program, behind a descriptor that is readable while there are any.
//
// A reader first reads a token from the descriptor, so that blocking, O_NONBLOCK, signals and
// thread cancellation all behave as on the kernel's channels, and then calls `take`.
template <class Event>
class EventQueue {
 public:
  EventQueue()
      : tokens_(
            [] { return checked(eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE), "cannot make eventfd"); },
            PrivateFd::InChild::kRenewCounter) {}

  [[nodiscard]] int fd() const { return tokens_.get(); }

  void push(Event event) {
    const std::unique_lock lock = lock_events();
    events_.push_back(std::move(event));
    if (tokens_.is_still_ours()) eventfd_write(fd(), 1);
  }

  // Nothing, if the token's event has been withdrawn. `on_take` runs before anyone can withdraw.
  std::optional<Event> take(auto on_take) {
    const std::unique_lock lock = lock_events();
    if (events_.empty()) return std::nullopt;
    std::optional<Event> event(std::move(events_.front()));
    events_.pop_front();
    on_take(*event);
    return event;
  }

  // Asks `matches` about each event, oldest first.
  std::vector<Event> withdraw(auto matches) {
    const std::unique_lock lock = lock_events();
    std::vector<Event> withdrawn;
    for (auto event = events_.begin(); event != events_.end();) {
      if (!matches(*event)) {
        ++event;
        continue;
      }
      withdrawn.push_back(std::move(*event));
      event = events_.erase(event);
      eventfd_t token = 0;
      const iovec into{&token, sizeof token};
      if (tokens_.is_still_ours()) preadv2(fd(), &into, 1, -1, RWF_NOWAIT);
    }
    return withdrawn;
  }

 private:
  // A child starts with a descriptor of its own, and none of its parent's events.
  std::unique_lock<std::mutex> lock_events() {
    std::unique_lock lock(mutex_);
    if (origin_.is_inherited()) {
      events_.clear();
      origin_ = {};
    }
    return lock;
  }

  PrivateFd tokens_;
  std::mutex mutex_;  // Guards the rest.
  std::deque<Event> events_;
  Origin origin_;
};

// Counts an object's events that the program holds. Destroying the object waits for them, as the
// manual pages promise.
class UnacknowledgedEvents {
 public:
  void add() {
    const std::scoped_lock lock(mutex_);
    ++count_;
  }

  void acknowledge(unsigned events) {
    const std::scoped_lock lock(mutex_);
    count_ -= std::min(count_, events);
    changed_.notify_all();
  }

  void wait_for_none(const std::string& holder, const char* remedy) {
    if (origin_.is_inherited()) return;
    std::unique_lock lock(mutex_);
    const auto are_none = [this] { return count_ == 0; };
    // Another thread may be about to acknowledge them.
    if (changed_.wait_for(lock, std::chrono::seconds(1), are_none)) return;
    explain(holder, " cannot be destroyed or moved until ", remedy, " is called for ", count_,
            " more of its events");
    changed_.wait(lock, are_none);
  }

 private:
  Origin origin_;
  std::mutex mutex_;
  std::condition_variable changed_;
  unsigned count_ = 0;
};

}  // namespace verbena::device
