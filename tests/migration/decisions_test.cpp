#include <cmath>

#include <gtest/gtest.h>
#include <rapidcheck.h>

#include "migration/protocol/convergence.hpp"
#include "stats/rate_limiter.hpp"

namespace verbena::migration {
namespace {

using namespace std::chrono_literals;
using Verdict = Convergence::Verdict;

// A link of fixed bandwidth, and a workload that dirties a set of pages at a fixed rate.
struct Simulation {
  Verdict run() {
    SendOptions options;
    options.timeout = 10s;
    Convergence convergence(options);
    convergence.start(remedies);
    for (double moved = size;; moved = remaining, ++rounds) {
      if (convergence.wants_latency()) convergence.handle_latency(2 * round_trip);
      const Seconds took = Seconds(moved / bandwidth) + 2 * round_trip;
      const auto end = now + std::chrono::ceil<std::chrono::nanoseconds>(took);
      now = std::min(end, convergence.deadline());
      if (now < end) return Verdict::kGiveUp;
      remaining = std::floor(std::min(dirty_set, dirty_rate * convergence.share() * took.count()));
      const Verdict verdict = convergence.handle_round(
          {static_cast<std::uint64_t>(moved), static_cast<std::uint64_t>(remaining), took, scan},
          now);
      if (verdict != Verdict::kAnotherRound && verdict != Verdict::kThrottle) return verdict;
    }
  }

  double size, bandwidth, dirty_set, dirty_rate;
  Convergence::Remedies remedies;
  Seconds round_trip{};
  Seconds scan{};
  double remaining = 0;
  int rounds = 1;
  Convergence::Time now;
};

double between(std::uint64_t low, std::uint64_t high) {
  return static_cast<double>(*rc::gen::inRange(low, high));
}

TEST(Convergence, TheBandwidthLimitCountsCompressedBytes) {
  SendOptions options;
  options.max_bandwidth = 20'000'000;
  Convergence convergence(options);
  convergence.start({});
  std::ignore = convergence.handle_round(
      {.moved = 100'000'000, .remaining = 4'000'000, .moving = 1s, .saved = 80'000'000}, {});
  EXPECT_NEAR(convergence.expected_pause().transfer.count(), 0.04, 0.001);
}

TEST(Convergence, OnlyARestThatCanBePushedSavesARoundTrip) {
  Convergence convergence({});
  convergence.start({}, 2 << 20);
  convergence.handle_latency(100ms);
  for (const auto& [remaining, seconds] : {std::pair(2U << 20, 0.1), {3U << 20, 0.15}}) {
    std::ignore = convergence.handle_round({1 << 30, remaining, 1s}, {});
    EXPECT_NEAR(convergence.expected_pause().round_trips.count(), seconds, 0.001);
  }
}

TEST(Convergence, ASlowerWorkloadOfAnySizeIsPausedWithinTheLimit) {
  EXPECT_TRUE(rc::check([] {
    const double size = between(1, 1ULL << 40);
    const double bandwidth = between(1 << 20, 1ULL << 34);
    Simulation simulation{size, bandwidth, size, bandwidth * between(0, 89) / 100};
    RC_ASSERT(simulation.run() == Verdict::kPause);
    RC_ASSERT(simulation.remaining / bandwidth <= 0.0301);
  }));
}

TEST(Convergence, AFasterOneIsGivenUpATimeOutAfterItsLastGain) {
  EXPECT_TRUE(rc::check([] {
    const double bandwidth = between(1 << 20, 1ULL << 34);
    const double dirty_set = std::floor(bandwidth * between(4, 2000) / 100);
    const double size = dirty_set * between(1, 10);
    Simulation simulation{size, bandwidth, dirty_set, bandwidth * between(2, 100)};
    RC_ASSERT(simulation.run() == Verdict::kGiveUp);
    const Seconds after_first = simulation.now.time_since_epoch() - Seconds(size / bandwidth);
    RC_ASSERT(std::abs(after_first.count() - 10) < 0.001 ||
              std::abs(after_first.count() - dirty_set / bandwidth) < 0.001);
  }));
}

TEST(Convergence, AFasterOneIsThrottledUntilItFitsOrElseSwitchedAtOnce) {
  EXPECT_TRUE(rc::check([](bool throttles) {
    const double bandwidth = between(1 << 20, 1ULL << 34);
    const double dirty_set = std::floor(bandwidth * between(4, 2000) / 100);
    Simulation simulation{dirty_set * between(1, 10),
                          bandwidth,
                          dirty_set,
                          bandwidth * between(2, 100),
                          {.throttle = throttles, .postcopy = true}};
    RC_ASSERT(simulation.run() == (throttles ? Verdict::kPause : Verdict::kSwitch));
    RC_ASSERT(throttles || simulation.rounds <= 2);
  }));
}

TEST(Convergence, FixedCostsAreNotTakenForLowBandwidth) {
  EXPECT_TRUE(rc::check([](bool throttle, bool postcopy) {
    const double bandwidth = between(10 << 20, 1ULL << 34);
    Simulation simulation{
        between(64 << 20, 1ULL << 40), bandwidth, 1e12, 100 * 4096, {throttle, postcopy}};
    simulation.round_trip = Seconds(between(0, 200'000) / 1e6);
    simulation.scan = Seconds(between(0, 200'000) / 1e6);
    RC_ASSERT(simulation.run() == Verdict::kPause);
    RC_ASSERT(simulation.remaining / bandwidth <= 0.0301);
  }));
}

TEST(Convergence, NorDoTheyExcuseAWorkloadThatIsTooFast) {
  Simulation simulation{.size = 2e9, .bandwidth = 1e8, .dirty_set = 1e8, .dirty_rate = 1e9};
  simulation.round_trip = 50ms;
  EXPECT_EQ(simulation.run(), Verdict::kGiveUp);
}

TEST(Convergence, NorAreTheyAReasonToLeaveTheThrottleUnused) {
  Simulation simulation{2e9, 1e9, 29e6, 1e9, {.throttle = true}};
  simulation.scan = 31ms;
  EXPECT_EQ(simulation.run(), Verdict::kPause);
  EXPECT_LT(simulation.remaining, 8e6);  // A quarter of the scan, at this bandwidth.
}

TEST(Convergence, RoundsGoOnWhileEachHalvesThePause) {
  Simulation simulation{.size = 2e9, .bandwidth = 1e10, .dirty_set = 2e9, .dirty_rate = 1e9};
  EXPECT_EQ(simulation.run(), Verdict::kPause);
  EXPECT_EQ(simulation.rounds, 3);  // After the first, the pause would be 20 ms; now it is 0.2.
}

TEST(Convergence, WithPostcopyOnlyAShortOrSmallRestIsPausedFor) {
  const auto verdict = [](double bandwidth, double dirty_set, bool has_postcopy) {
    return Simulation{2e9, bandwidth, dirty_set, 1e12, {.postcopy = has_postcopy}}.run();
  };
  EXPECT_EQ(verdict(1e10, 2e8, false), Verdict::kPause);  // 20 ms, of the 30 allowed.
  EXPECT_EQ(verdict(1e10, 2e8, true), Verdict::kSwitch);
  EXPECT_EQ(verdict(1e10, 1e7, true), Verdict::kPause);
  EXPECT_EQ(verdict(1e8, 2e6, true), Verdict::kPause);

  // Postcopy's pause would have to scan too.
  Convergence long_scan({});
  long_scan.start({.postcopy = true});
  EXPECT_EQ(long_scan.handle_round({3'000'000, 3'000'000, 1ms, 15ms}, {}), Verdict::kPause);
}

TEST(Convergence, OnlyRaisingALimitStartsTheTimeOutAnew) {
  const Convergence::Time start;
  const auto deadline_after = [&](Seconds downtime, std::uint64_t bandwidth) {
    SendOptions options;
    options.max_bandwidth = 1'000'000;
    Convergence convergence(options);
    convergence.start({});
    EXPECT_EQ(convergence.handle_round({5'000'000, 5'000'000, 5s}, start), Verdict::kAnotherRound);
    convergence.set_limits(downtime, bandwidth, start + 20s);
    return convergence.deadline() - start;
  };
  EXPECT_EQ(deadline_after(30ms, 1'000'000), 30s);
  EXPECT_EQ(deadline_after(20ms, 500'000), 30s);
  EXPECT_EQ(deadline_after(40ms, 1'000'000), 50s);
  EXPECT_EQ(deadline_after(30ms, 2'000'000), 50s);
  EXPECT_EQ(deadline_after(30ms, 0), 50s);
}

TEST(RateLimiter, ANewRateShortensAWaitButNeverLengthensIt) {
  const RateLimiter::Time now(1h);
  RateLimiter limiter(100);
  EXPECT_EQ(limiter.schedule(1000, now), now + 10s);
  EXPECT_EQ(limiter.set_rate(400, now + 2s), now + 4s);
  EXPECT_EQ(limiter.set_rate(1, now + 3s), now + 4s);
  EXPECT_EQ(limiter.schedule(5, now + 4s), now + 9s);
  EXPECT_EQ(limiter.set_rate(0, now + 5s), now + 5s);
}

TEST(RateLimiter, NoStretchOfTimeCarriesMoreThanItsShare) {
  EXPECT_TRUE(rc::check([](const std::vector<std::pair<std::uint16_t, std::uint8_t>>& sends) {
    constexpr double kRate = 1e6;
    RateLimiter pacer(static_cast<std::uint64_t>(kRate));
    RateLimiter::Time now(1h);
    std::vector<std::pair<RateLimiter::Time, double>> starts;  // When, and the bytes sent since.
    for (const auto& [bytes, idle] : sends) {
      now += std::chrono::milliseconds(idle);
      starts.emplace_back(now, 0);
      now = std::max(now, pacer.schedule(bytes, now));
      for (auto& [start, total] : starts) {
        total += bytes;
        RC_ASSERT(total <= kRate * Seconds(now - start + RateLimiter::kCatchUp).count() + 0.01);
      }
    }
  }));
}

}  // namespace
}  // namespace verbena::migration
