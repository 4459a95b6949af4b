#include "device/os/reactor.hpp"

#include <pthread.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>

#include <algorithm>

#include "base/cores.hpp"
#include "base/signals.hpp"
#include "device/os/annotations.hpp"
#include "device/os/errors.hpp"

namespace verbena::device {
namespace {

int control(const PrivateFd& poller, int operation, int fd, std::uint32_t events, void* tag) {
  epoll_event event{.events = events, .data = {.ptr = tag}};
  return epoll_ctl(poller.get(), operation, fd, &event);
}

}  // namespace

Watcher::~Watcher() {
  if (is_inherited()) return;
  auto& reactor = per_process<Reactor>();
  const std::scoped_lock lock(reactor.mutex_);
  reactor.watchers_.erase(this);
  reactor.cancel_alarm(*this);
}

void Watcher::wake_at(Clock::time_point time) {
  if (time >= alarm_.load()) return;
  auto& reactor = per_process<Reactor>();
  const std::scoped_lock lock(reactor.mutex_);
  if (time >= alarm_.load()) return;
  reactor.cancel_alarm(*this);
  alarm_ = time;
  const auto added = reactor.alarms_.emplace(std::pair(time, this), weak_from_this()).first;
  if (added == reactor.alarms_.begin()) reactor.set_timer();
}

void Watcher::watch(int fd, std::uint32_t events) {
  auto& reactor = per_process<Reactor>();
  const std::scoped_lock lock(reactor.mutex_);
  reactor.watchers_.try_emplace(this, weak_from_this());
  if (control(reactor.poller_, EPOLL_CTL_MOD, fd, events | EPOLLET, this) == 0) return;
  checked(control(reactor.poller_, EPOLL_CTL_ADD, fd, events | EPOLLET, this),
          "cannot watch a socket");
}

void Watcher::unwatch(int fd) {
  auto& reactor = per_process<Reactor>();
  const std::scoped_lock lock(reactor.mutex_);
  control(reactor.poller_, EPOLL_CTL_DEL, fd, 0, this);
}

Reactor::Lease::Lease() {
  auto& reactor = per_process<Reactor>();
  const std::scoped_lock lock(reactor.life_mutex_);
  if (reactor.leases_ == 0) {
    try {
      reactor.start();
    } catch (...) {
      reactor.stop();
      throw;
    }
  }
  ++reactor.leases_;
}

Reactor::Lease::~Lease() {
  if (origin_.is_inherited()) return;
  auto& reactor = per_process<Reactor>();
  const std::scoped_lock lock(reactor.life_mutex_);
  if (--reactor.leases_ == 0) reactor.stop();
}

void Reactor::start() {
  working_reserve_ = DescriptorReservation(kReservedForNewLinks + kReservedForFiles);
  {
    const std::scoped_lock lock(mutex_);
    poller_ = PrivateFd([] { return checked(epoll_create1(EPOLL_CLOEXEC), "cannot make epoll"); });
    timer_ = PrivateFd([] {
      return checked(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC), "cannot make a timer");
    });
    stop_signal_ =
        PrivateFd([] { return checked(eventfd(0, EFD_CLOEXEC), "cannot make eventfd"); });
    checked(control(poller_, EPOLL_CTL_ADD, timer_.get(), EPOLLIN | EPOLLET, &timer_),
            "cannot watch the timer");
    checked(control(poller_, EPOLL_CTL_ADD, stop_signal_.get(), EPOLLIN, &stop_signal_),
            "cannot watch eventfd");
    set_timer();
  }
  const SignalsBlocked blocked;
  const std::size_t cores = usable_cores();
  if (cores > 1) copy_helper_.start();
  // Two at least, so that one long copy does not hold up every other link.
  for (std::size_t worker = 0; worker < std::clamp<std::size_t>(cores, 2, kMaxWorkers); ++worker) {
    workers_.emplace_back([this, worker] { work(worker); });
  }
}

void Reactor::stop() {
  eventfd_write(stop_signal_.get(), 1);
  for (std::thread& worker : workers_) worker.join();
  workers_.clear();
  copy_helper_.stop();
  working_reserve_.reset();
  const std::scoped_lock lock(mutex_);
  poller_.reset();
  timer_.reset();
  stop_signal_.reset();
}

void Reactor::work(std::size_t worker) {
  const Unobserved unobserved;
  pthread_setname_np(pthread_self(), "verbena0");
  for (;;) {
    // One at a time, so that an idle worker takes the next.
    epoll_event event{};
    if (epoll_wait(poller_.get(), &event, 1, -1) < 0) {
      if (errno == EINTR) continue;
      return;  // The program has closed our descriptor.
    }
    if (event.data.ptr == &stop_signal_) return;
    const std::scoped_lock busy(fork_lock(static_cast<ForkLock>(worker)));
    try {
      if (event.data.ptr == &timer_) {
        ring_alarms();
      } else {
        wake(static_cast<const Watcher*>(event.data.ptr));
      }
    } catch (...) {  // NOLINT(bugprone-empty-catch): out of memory; the peer's time-out reports it.
    }
  }
}

// The watcher may be gone, so its address is only a name until it is found.
void Reactor::wake(const Watcher* watcher) {
  std::shared_ptr<Watcher> alive;
  {
    const std::scoped_lock lock(mutex_);
    if (const auto found = watchers_.find(watcher); found != watchers_.end()) {
      alive = found->second.lock();
    }
  }
  if (alive) alive->on_wake();
}

// Takes one alarm. If another is due, the timer fires again at once, for whichever worker is idle.
void Reactor::ring_alarms() {
  std::shared_ptr<Watcher> due;
  {
    const std::scoped_lock lock(mutex_);
    if (!alarms_.empty() && alarms_.begin()->first.first <= Clock::now()) {
      due = alarms_.extract(alarms_.begin()).mapped().lock();
      if (due) due->alarm_ = kNever;
    }
    set_timer();
  }
  if (due) due->on_wake();
}

void Reactor::set_timer() {
  itimerspec setting{};
  if (!alarms_.empty()) {
    constexpr std::int64_t kSecond = 1'000'000'000;
    const std::chrono::nanoseconds time = alarms_.begin()->first.first.time_since_epoch();
    const std::int64_t count = std::max<std::int64_t>(time.count(), 1);  // Zero would disarm it.
    setting.it_value = {.tv_sec = count / kSecond, .tv_nsec = count % kSecond};
  }
  timerfd_settime(timer_.get(), TFD_TIMER_ABSTIME, &setting, nullptr);
}

void Reactor::cancel_alarm(Watcher& watcher) { alarms_.erase({watcher.alarm_.load(), &watcher}); }

}  // namespace verbena::device
