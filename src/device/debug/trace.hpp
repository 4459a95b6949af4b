#pragma once

// The timeline of VERBENA_TRACE, in the JSON array format of Chrome's and Perfetto's traces. Every
// process appends each event with one write, so nothing is kept in memory or lost to a kill.

#include <cstdint>
#include <string_view>

namespace verbena::device::trace {

// Each queue pair has the track of its number.
inline constexpr std::uint32_t kProcessTrack = 0;

bool is_on();

void name_track(std::uint32_t track, std::string_view name);
void mark(std::uint32_t track, std::string_view category, std::string_view name,
          std::string_view detail);
// A span's two ends have the same name and number. Spans may overlap.
void begin(std::string_view name, std::uint64_t number, std::string_view detail);
void end(std::string_view name, std::uint64_t number, std::string_view outcome);

}  // namespace verbena::device::trace
