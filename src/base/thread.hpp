#pragma once

#include <pthread.h>

#include <stdexcept>
#include <system_error>
#include <thread>
#include <utility>

#include "base/signals.hpp"
#include "base/system_error.hpp"

namespace verbena {

// Its text names the limit that was hit.
class ThreadError : public std::runtime_error {
 public:
  ThreadError() : std::runtime_error("cannot start a thread: " + thread_error_text()) {}
};

// Every thread of the library starts here, so that none runs the application's signal handlers: a
// handler that touched a region could wait for the very thread that it had interrupted.
// `name` has at most 15 characters. Throws ThreadError.
template <class Work>
std::jthread start_thread(const char* name, Work work) {
  const SignalsBlocked blocked;
  try {
    return std::jthread([name, work = std::move(work)](const std::stop_token& stop) mutable {
      pthread_setname_np(pthread_self(), name);
      if constexpr (std::is_invocable_v<Work&, const std::stop_token&>) {
        work(stop);
      } else {
        work();
      }
    });
  } catch (const std::system_error&) {
    throw ThreadError();
  }
}

}  // namespace verbena
