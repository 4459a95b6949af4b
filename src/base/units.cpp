#include "base/units.hpp"

#include <algorithm>
#include <cctype>
#include <limits>
#include <optional>

#include "base/concat.hpp"

namespace verbena {
namespace {

// A unit's worth, as a fraction, since a bit is an eighth of a byte.
struct Scale {
  std::uint64_t times = 1;
  std::uint64_t over = 1;
};

struct Quantity {
  std::optional<Scale> (*scale_of)(std::string_view unit);
  std::uint64_t most;
  std::string_view examples;
  std::string_view range;
};

constexpr std::string_view kPrefixes = "kmgtp";

bool remove_suffix(std::string_view& text, std::string_view suffix) {
  if (!text.ends_with(suffix)) return false;
  text.remove_suffix(suffix.size());
  return true;
}

std::optional<Scale> prefix_scale(std::string_view prefix, std::uint64_t base, std::uint64_t over) {
  Scale scale{.over = over};
  if (prefix.empty()) return scale;
  for (const char letter : kPrefixes) {
    scale.times *= base;
    if (prefix == std::string_view(&letter, 1)) return scale;
  }
  return std::nullopt;
}

std::optional<Scale> size_scale(std::string_view unit) {
  remove_suffix(unit, "b");
  if (unit.size() == 2) remove_suffix(unit, "i");
  return prefix_scale(unit, 1024, 1);
}

std::optional<Scale> rate_scale(std::string_view unit) {
  remove_suffix(unit, "/s");
  return remove_suffix(unit, "bit") ? prefix_scale(unit, 1000, 8) : size_scale(unit);
}

std::optional<Scale> time_scale(std::string_view unit) {
  if (unit == "us" || unit == "µs") return Scale{1};
  if (unit == "ms") return Scale{1'000};
  if (unit == "s") return Scale{1'000'000};
  if (unit == "m" || unit == "min") return Scale{60'000'000};
  if (unit == "h") return Scale{3'600'000'000};
  return std::nullopt;
}

// Exact, in integers, and rounded up, so that only zero gives zero.
Parsed<std::uint64_t> parse(std::string_view text, const Quantity& quantity) {
  const auto refuse = [&](std::string_view complaint, std::string_view advice) {
    return mistake(concat("'", text, "' ", complaint, " ", advice));
  };
  const std::string_view number = text.substr(0, text.find_first_not_of("0123456789."));
  std::string unit(text.substr(number.size()));
  if (unit.size() > 1 && unit.front() == ' ') unit.erase(0, 1);
  for (char& letter : unit) letter = static_cast<char>(std::tolower(letter & 0xff));

  const std::optional<Scale> scale = quantity.scale_of(unit);
  if (!scale || number.empty() || number.ends_with('.') || std::ranges::count(number, '.') > 1) {
    return refuse("is not", quantity.examples);
  }
  constexpr std::size_t kMostDigits = 22;  // Times the largest scale, they fit 128 bits.
  if (number.size() > kMostDigits) return refuse("has too many digits;", quantity.range);

  __uint128_t numerator = 0;
  __uint128_t denominator = scale->over;
  bool in_fraction = false;
  for (const char digit : number) {
    if (digit == '.') {
      in_fraction = true;
      continue;
    }
    numerator = numerator * 10 + (digit - '0');
    if (in_fraction) denominator *= 10;
  }
  const __uint128_t value = (numerator * scale->times + denominator - 1) / denominator;
  if (value > quantity.most) return refuse("is too large;", quantity.range);
  return static_cast<std::uint64_t>(value);
}

constexpr std::uint64_t kMostBytes = std::numeric_limits<std::int64_t>::max();

}  // namespace

Parsed<std::uint64_t> parse_size(std::string_view text) {
  return parse(text, {size_scale, kMostBytes, "a size such as 4096, 512M or 1.5GiB",
                      "a size is below 8192P"});
}

Parsed<std::uint64_t> parse_rate(std::string_view text) {
  return parse(text, {rate_scale, kMostBytes, "a rate such as 100M (bytes a second) or 10Gbit",
                      "a rate is below 8192P"});
}

Parsed<std::chrono::microseconds> parse_time(std::string_view text) {
  constexpr std::chrono::microseconds kYear = std::chrono::days(365);
  return parse(text, {time_scale, kYear.count(), "a time with a unit, such as 500us, 30ms or 2s",
                      "a time is at most 8760h"})
      .map([](std::uint64_t count) { return std::chrono::microseconds(count); });
}

}  // namespace verbena
