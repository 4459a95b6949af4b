#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <unordered_map>
#include <vector>

#include "device/os/copy_helper.hpp"
#include "device/os/descriptors.hpp"

namespace verbena::device {

using Clock = std::chrono::steady_clock;
inline constexpr Clock::time_point kNever = Clock::time_point::max();

// Something that the device's threads serve. It may be woken for no reason, and on several threads
// at once, so it keeps its own deadlines and its own lock.
class Watcher : public std::enable_shared_from_this<Watcher> {
 public:
  Watcher() = default;
  Watcher(const Watcher&) = delete;
  Watcher& operator=(const Watcher&) = delete;
  virtual ~Watcher();

  virtual void on_wake() = 0;

  // Keeps only the earliest time asked for; `on_wake` asks again for any later one.
  void wake_at(Clock::time_point time);
  // After those that are due already.
  void wake_soon() { wake_at(Clock::now()); }
  [[nodiscard]] bool is_inherited() const { return origin_.is_inherited(); }

 protected:
  // Edge-triggered. A later call replaces the events; closing `fd` ends the watch, unless its file
  // is open elsewhere too.
  void watch(int fd, std::uint32_t events);
  void unwatch(int fd);

  template <class T>
  std::shared_ptr<T> shared_as() {
    return std::static_pointer_cast<T>(shared_from_this());
  }

 private:
  friend class Reactor;
  Origin origin_;
  std::atomic<Clock::time_point> alarm_{kNever};  // Written under the reactor's mutex.
};

// While the threads exist, the reserve has this many descriptors beyond those that queue pairs have
// reserved. Some are for links whose first frame has not come yet, if only to refuse them. The
// others are for the files that setting up a link opens for a moment.
inline constexpr std::size_t kReservedForNewLinks = 3;
inline constexpr std::size_t kReservedForFiles = 3;

// The device's threads. They exist only while a lease does, and sleep unless there is work.
class Reactor {
 public:
  // The last one must end on one of the program's threads, with no lock held: it joins the workers.
  class Lease {
   public:
    Lease();
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;
    ~Lease();

   private:
    Origin origin_;
  };

  // For those who hold a lease, and for the workers.
  CopyHelper& helper() { return copy_helper_; }

 private:
  friend class Watcher;

  void start();
  void stop();
  void work(std::size_t worker);
  void wake(const Watcher* watcher);
  void ring_alarms();
  void set_timer();
  void cancel_alarm(Watcher& watcher);

  std::mutex life_mutex_;  // Guards the next four, and comes before `mutex_`.
  std::size_t leases_ = 0;
  DescriptorReservation working_reserve_;
  std::vector<std::thread> workers_;
  CopyHelper copy_helper_;

  std::mutex mutex_;  // Guards the rest. The descriptors change only while no worker runs.
  PrivateFd poller_;
  PrivateFd timer_;
  PrivateFd stop_signal_;
  std::unordered_map<const Watcher*, std::weak_ptr<Watcher>> watchers_;
  std::map<std::pair<Clock::time_point, const Watcher*>, std::weak_ptr<Watcher>> alarms_;
};

}  // namespace verbena::device
