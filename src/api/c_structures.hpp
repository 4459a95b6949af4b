#pragma once

// The structures of the C API, as those of the C++ API.

#include "verbena/verbena.h"
#include "verbena/verbena.hpp"

// NOLINTNEXTLINE(readability-identifier-naming): the C API names its handles.
struct verbena_steering {
  // Any thread may use both.
  verbena::Steering steering;
  std::stop_source stop;
};

namespace verbena::c {

Result<SendOptions> options_from(const verbena_options* given);
Result<Source> source_from(const verbena_source* given);
Result<Destination> destination_from(const verbena_destination* given);
// Zero is the default.
std::chrono::microseconds max_downtime_from(std::uint64_t microseconds);

}  // namespace verbena::c
