#pragma once

#include <sys/eventfd.h>

#include <deque>
#include <functional>
#include <future>
#include <mutex>

#include "base/unique_fd.hpp"

namespace verbena {

// Carries calls of hooks from the engine's threads to the application's.
class HookQueue {
 public:
  explicit HookQueue(UniqueFd event) : event_(std::move(event)) {}

  // Readable while a call waits.
  [[nodiscard]] int fd() const { return event_.get(); }

  // Each gives a hook that stands for `hook`. This one waits for the call, and has its result or
  // its exception.
  template <class Returned, class... Arguments>
  std::function<Returned(Arguments...)> awaited(std::function<Returned(Arguments...)> hook) {
    if (!hook) return nullptr;
    return [this, hook = std::move(hook)](Arguments... arguments) {
      const auto call =
          std::make_shared<std::packaged_task<Returned()>>([&] { return hook(arguments...); });
      std::future<Returned> result = call->get_future();
      add({[call] { (*call)(); }, /*is_awaited=*/true});
      return result.get();
    };
  }

  // This one does not wait: in postcopy the application's thread may itself be waiting for a page.
  template <class News>
  std::function<void(const News&)> posted(std::function<void(const News&)> hook) {
    if (!hook) return nullptr;
    auto shared = std::make_shared<decltype(hook)>(std::move(hook));
    return [this, shared](const News& news) { add({[shared, news] { (*shared)(news); }}); };
  }

  // No call follows. From now on `fd` stays readable.
  void close() {
    const std::scoped_lock lock(mutex_);
    is_closed_ = true;
    eventfd_write(fd(), 1);
  }

  // Makes the calls that wait. True if none will follow.
  enum class Scope { kAll, kOnlyAwaited };
  bool deliver(Scope scope) {
    std::unique_lock lock(mutex_);
    while (!calls_.empty()) {
      const Call call = std::move(calls_.front());
      calls_.pop_front();
      lock.unlock();
      if (call.is_awaited || scope == Scope::kAll) call.run();
      lock.lock();
    }
    if (eventfd_t ignored = 0; !is_closed_) eventfd_read(fd(), &ignored);
    return is_closed_;
  }

 private:
  // Past this, news is dropped: nobody is reading it.
  static constexpr std::size_t kMostWaiting = 1024;
  struct Call {
    std::function<void()> run;
    bool is_awaited = false;
  };

  void add(Call call) {
    const std::scoped_lock lock(mutex_);
    if (call.is_awaited || calls_.size() < kMostWaiting) calls_.push_back(std::move(call));
    eventfd_write(fd(), 1);
  }

  const UniqueFd event_;
  std::mutex mutex_;  // Guards the rest, and the event's count.
  std::deque<Call> calls_;
  bool is_closed_ = false;
};

}  // namespace verbena
