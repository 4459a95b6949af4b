#pragma once

#include <sys/types.h>

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>

#include "errors/failure.hpp"

namespace verbena::memory {

// The calls of madvise in which this process's threads are blocked.
//
// userfaultfd reports MADV_DONTNEED and MADV_REMOVE alike, although shared memory keeps its data
// through the first. The caller stays blocked until its event is read, and /proc shows its advice.
class MadviseCalls {
 public:
  // Finds every call whose event is waiting to be read, and perhaps others.
  Expected<> find();
  // For the event that has just been read: whether its call removes the data. Nothing if no thread
  // made it, as with io_uring, or /proc hides it, as in a process that is not dumpable.
  [[nodiscard]] std::optional<bool> take(std::uintptr_t start, std::uintptr_t end);
  // No event is waiting.
  void forget();

 private:
  struct Call {
    std::uintptr_t start;
    std::uintptr_t end;
    std::uint64_t advice;
  };

  Expected<> look_at(pid_t thread, std::chrono::steady_clock::time_point deadline);

  std::map<pid_t, Call> calls_;
  // Reading an event wakes the callers of all the others for a moment. Until none is left, this has
  // the processor time that each thread had used by the first look after the latest read.
  std::optional<std::map<pid_t, std::chrono::nanoseconds>> since_wake_up_;
};

}  // namespace verbena::memory
