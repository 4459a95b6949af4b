#pragma once

#include <chrono>

namespace verbena {

using Clock = std::chrono::steady_clock;
using Time = Clock::time_point;

}  // namespace verbena
