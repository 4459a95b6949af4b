#pragma once

#include <functional>
#include <future>
#include <thread>

#include "base/thread.hpp"
#include "errors/guarded.hpp"

namespace verbena::migration {

// The thread that runs the protocol from postcopy's commit on, since the caller's may wait for a
// page. It starts before the commit, while the lack of a thread costs nothing, and waits for
// `begin`.
class PostcopyThread {
 public:
  explicit PostcopyThread(std::function<Expected<>()> work)
      : thread_(start_thread("verbena-postcpy", [this, work = std::move(work),
                                                 is_wanted = is_wanted_.get_future()]() mutable {
          if (is_wanted.get()) outcome_ = guarded(work);
        })) {}
  PostcopyThread(const PostcopyThread&) = delete;
  PostcopyThread& operator=(const PostcopyThread&) = delete;
  ~PostcopyThread() {
    if (!has_begun_) is_wanted_.set_value(false);
  }

  void begin() {
    has_begun_ = true;
    is_wanted_.set_value(true);
  }
  Expected<> finish() {
    thread_.join();
    return std::move(outcome_);
  }

 private:
  bool has_begun_ = false;
  std::promise<bool> is_wanted_;
  Expected<> outcome_;  // The thread's, until it has been joined.
  std::jthread thread_;
};

}  // namespace verbena::migration
