#pragma once

#include <chrono>
#include <ctime>

namespace verbena {

using Clock = std::chrono::steady_clock;
using Time = Clock::time_point;

// How long the calling thread has run, which leaves out its waits for a core.
inline Clock::duration thread_cpu_time() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

}  // namespace verbena
