#pragma once

#include <sched.h>

#include <cstddef>
#include <thread>

namespace verbena {

// Those that the calling thread may run on.
inline std::size_t usable_cores() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
  return std::thread::hardware_concurrency();  // There are more than the set can hold.
}

}  // namespace verbena
