#include "cli/output/axis.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <span>
#include <string_view>

#include <fmt/format.h>

namespace verbena::cli {
namespace {

constexpr double kMostSteps = 5;

struct Unit {
  std::string_view suffix;
  double size = 1;
  double used_from = size;
};

// Each list has the smallest unit first.
constexpr std::array kCountUnits{Unit{""}};
constexpr std::array kByteUnits{Unit{" B"}, Unit{" KiB", 0x1p10}, Unit{" MiB", 0x1p20},
                                Unit{" GiB", 0x1p30}, Unit{" TiB", 0x1p40}};
// What would be rounded to 1000 takes the next unit. Minutes and hours begin late, since their
// fractions are hard to read.
constexpr std::array kTimeUnits{Unit{" ns", 1e-9},           Unit{" µs", 1e-6, 999.5e-9},
                                Unit{" ms", 1e-3, 999.5e-6}, Unit{" s", 1, 999.5e-3},
                                Unit{" min", 60, 5 * 60},    Unit{" h", 3600, 5 * 3600}};

std::span<const Unit> units_of(Measure measure) {
  if (measure == Measure::kCount) return kCountUnits;
  if (measure == Measure::kSeconds) return kTimeUnits;
  return kByteUnits;
}

const Unit& unit_for(double value, Measure measure) {
  const std::span<const Unit> units = units_of(measure);
  std::size_t index = 0;
  while (index + 1 < units.size() && value >= units[index + 1].used_from) ++index;
  return units[index];
}

// The least round step that is at least `least`.
double round_step(double least, Measure measure) {
  if (measure == Measure::kBytes || measure == Measure::kBytesPerSecond) {
    return std::exp2(std::ceil(std::log2(least)));
  }
  const double power = std::pow(10, std::floor(std::log10(least)));
  for (const double factor : {1, 2, 5}) {
    if (factor * power >= least) return factor * power;
  }
  return 10 * power;
}

// With two decimals at most, and no zeros at their end.
std::string number_text(double number) { return fmt::format("{}", std::round(number * 100) / 100); }

}  // namespace

std::vector<Tick> ticks_covering(double most, Measure measure) {
  const Unit& unit = unit_for(most, measure);
  // There is no half a byte, or half a fault.
  const double least_step = units_of(measure).front().size / unit.size;
  const double step = round_step(std::max(most / unit.size / kMostSteps, least_step), measure);
  std::vector<Tick> ticks{{0, "0"}};
  while (ticks.size() < 2 || ticks.back().place < most) {
    const double number = step * static_cast<double>(ticks.size());
    ticks.push_back(
        {number * unit.size, fmt::format("{}{}{}", number_text(number), unit.suffix,
                                         measure == Measure::kBytesPerSecond ? "/s" : "")});
  }
  return ticks;
}

std::vector<Tick> ticks_within(double most, Measure measure) {
  std::vector<Tick> ticks = ticks_covering(most, measure);
  if (ticks.back().place > most) ticks.pop_back();
  return ticks;
}

std::string time_text(std::chrono::duration<double> time) {
  if (time.count() == 0) return "0 s";
  const Unit& unit = unit_for(time.count(), Measure::kSeconds);
  const double number = time.count() / unit.size;
  return number_text(number < 10 ? number : std::round(number)).append(unit.suffix);
}

}  // namespace verbena::cli
