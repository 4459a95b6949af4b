#pragma once

// Round ticks and natural units for the axes of a chart.

#include <chrono>
#include <string>
#include <vector>

namespace verbena::cli {

enum class Measure { kCount, kBytes, kBytesPerSecond, kSeconds };

struct Tick {
  double place = 0;
  std::string text;
};

// A few evenly spaced ticks in one unit, from zero to the first at or beyond `most`. The step
// is a power of two for bytes, and otherwise 1, 2 or 5 times a power of ten.
std::vector<Tick> ticks_covering(double most, Measure measure);
// Those of them that are not beyond `most`.
std::vector<Tick> ticks_within(double most, Measure measure);

// Such as "57 µs", "1.25 ms" or "12 min".
std::string time_text(std::chrono::duration<double> time);

}  // namespace verbena::cli
