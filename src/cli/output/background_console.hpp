#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>

#include <fmt/format.h>

#include "base/thread.hpp"
#include "cli/output/console.hpp"

namespace verbena::cli {

// Prints on a thread of its own, so that a log reader that stalls holds up no connection. Any
// thread may use it.
class BackgroundConsole {
 public:
  BackgroundConsole()
      : thread_(start_thread("console", [shared = shared_] { shared->print_all(); })) {}
  BackgroundConsole(const BackgroundConsole&) = delete;
  BackgroundConsole& operator=(const BackgroundConsole&) = delete;

  ~BackgroundConsole() {
    std::unique_lock lock(shared_->mutex);
    shared_->is_closing = true;
    shared_->changed.notify_all();
    if (!shared_->changed.wait_for(lock, kLastWait, [this] { return shared_->has_ended; })) {
      thread_.detach();
    }
  }

  void print(std::function<void()> action) {
    const std::scoped_lock lock(shared_->mutex);
    if (shared_->waiting.size() < kMostWaiting) {
      shared_->waiting.push_back(std::move(action));
    } else {
      ++shared_->dropped;
    }
    shared_->changed.notify_all();
  }

 private:
  static constexpr std::size_t kMostWaiting = 10'000;
  static constexpr auto kLastWait = std::chrono::seconds(1);

  struct Shared {
    void print_all() {
      std::unique_lock lock(mutex);
      while (changed.wait(lock, [this] { return !waiting.empty() || is_closing; }),
             !waiting.empty()) {
        const std::function<void()> action = std::move(waiting.front());
        waiting.pop_front();
        const std::size_t lost = waiting.empty() ? std::exchange(dropped, 0) : 0;
        lock.unlock();
        action();
        if (lost != 0)
          console::note(fmt::format("left out {} lines that nobody was reading", lost));
        lock.lock();
      }
      has_ended = true;
      changed.notify_all();
    }

    std::mutex mutex;  // Guards the rest.
    std::condition_variable changed;
    std::deque<std::function<void()>> waiting;
    std::size_t dropped = 0;
    bool is_closing = false;
    bool has_ended = false;
  };

  const std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
  std::jthread thread_;
};

}  // namespace verbena::cli
