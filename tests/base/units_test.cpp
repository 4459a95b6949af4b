#include "base/units.hpp"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include "base/text.hpp"

namespace verbena {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;

constexpr std::uint64_t kMiB = 1 << 20;

TEST(Units, SizesArePowersOf1024InAnySpelling) {
  for (const char* text : {"2G", "2g", "2GB", "2GiB", "2gib", "2Gi", "2 GiB", "2048M", "2.0G"}) {
    EXPECT_EQ(parse_size(text).value_or(0), 2048 * kMiB) << text;
  }
  EXPECT_EQ(*parse_size("0"), 0U);
  EXPECT_EQ(*parse_size("17B"), 17U);
  EXPECT_EQ(*parse_size("1.5G"), 1536 * kMiB);
  EXPECT_EQ(*parse_size(".5k"), 512U);
  EXPECT_EQ(*parse_size("010"), 10U);
}

TEST(Units, RatesAreBytesOrDecimalBits) {
  EXPECT_EQ(*parse_rate("100M"), 100 * kMiB);
  EXPECT_EQ(*parse_rate("100MiB/s"), 100 * kMiB);
  EXPECT_EQ(*parse_rate("10Gbit"), 1'250'000'000U);
  EXPECT_EQ(*parse_rate("2.5mbit/s"), 312'500U);
}

TEST(Units, TimesNeedAUnit) {
  EXPECT_EQ(*parse_time("500us"), 500us);
  EXPECT_EQ(*parse_time("30ms"), 30ms);
  EXPECT_EQ(*parse_time("1.5s"), 1500ms);
  EXPECT_EQ(*parse_time("2m"), 2min);
  EXPECT_EQ(*parse_time("1h"), 1h);
  EXPECT_THAT(parse_time("30").error().message, HasSubstr("with a unit"));
}

TEST(Units, ATinyRateDoesNotBecomeTheZeroThatMeansNoLimit) { EXPECT_EQ(*parse_rate("1bit"), 1U); }

TEST(Units, NonsenseIsRefused) {
  for (const char* text : {"", "G", "-1", "+1", "1e3", "0x10", "1.", ".", "1.2.3", "1GG", "1iB",
                           " 1", "1 ", "nan", "1Gbit", "1G/s", "1,5G"}) {
    EXPECT_FALSE(parse_size(text)) << text;
  }
}

TEST(Units, LimitsAreExact) {
  EXPECT_EQ(*parse_size("9223372036854775807"), 9223372036854775807U);
  EXPECT_THAT(parse_size("8192P").error().message, HasSubstr("too large"));
  EXPECT_THAT(parse_size("9999999999999999999999P").error().message, HasSubstr("too large"));
  EXPECT_FALSE(parse_size(std::string(1000, '9')));
  EXPECT_TRUE(parse_time("8760h"));
  EXPECT_FALSE(parse_time("8761h"));
}

RC_GTEST_PROP(Units, AWholeSizeIsExactOrTooLarge, (std::uint64_t count)) {
  const int power = *rc::gen::inRange(0, 6);
  count >>= *rc::gen::inRange(0, 64);
  const __uint128_t exact = __uint128_t{count} << (10 * power);
  const Parsed<std::uint64_t> size = parse_size(std::to_string(count) + "BKMGTP"[power]);
  RC_ASSERT(size.has_value() == (exact >> 63 == 0));
  if (size) RC_ASSERT(*size == static_cast<std::uint64_t>(exact));
}

RC_GTEST_PROP(Units, EightBitsAreAByte, (std::uint32_t bytes)) {
  RC_ASSERT(*parse_rate(std::to_string(std::uint64_t{bytes} * 8) + "bit") == bytes);
}

RC_GTEST_PROP(Units, AFractionOfASecondIsExact, (std::uint16_t seconds)) {
  const int millionths = *rc::gen::inRange(0, 1'000'000);
  const std::string digits = std::to_string(1'000'000 + millionths).substr(1);
  RC_ASSERT(parse_time(std::to_string(seconds) + "." + digits + "s")->count() ==
            seconds * std::int64_t{1'000'000} + millionths);
}

RC_GTEST_PROP(Units, APrintedSizeReadsBackWithinFivePercent, (std::uint64_t size)) {
  size >>= 5;
  const std::uint64_t read = *parse_size(size_text(size));
  RC_ASSERT(std::max(read, size) - std::min(read, size) <= size / 20);
}

RC_GTEST_PROP(Units, AnyTextIsAnsweredAndEverySizeIsARate, ()) {
  const auto text = *rc::gen::resize(
      6, rc::gen::container<std::string>(rc::gen::elementOf(std::string("0019. kGiBs/\xff"))));
  if (const Parsed<std::uint64_t> size = parse_size(text)) {
    RC_ASSERT(*parse_rate(text) == *size);
  } else {
    RC_ASSERT(size.error().message.find(text) != std::string::npos);
  }
}

}  // namespace
}  // namespace verbena
