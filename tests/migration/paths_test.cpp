// The estimate of a path, and the choice to compress, on a simulated clock.

#include <deque>

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include "compression/policy.hpp"
#include "stats/path_estimate.hpp"

namespace verbena {
namespace {

using namespace std::chrono_literals;

RC_GTEST_PROP(PathEstimate, ItsWindowSoonFillsAnyPathAndStaysBounded, ()) {
  constexpr std::uint64_t kPiece = 256 << 10;
  const std::chrono::microseconds delay(*rc::gen::inRange(100, 100'000));
  const std::chrono::microseconds per_piece(*rc::gen::inRange(200, 5'000));
  const double bandwidth = kPiece / std::chrono::duration<double>(per_piece).count();
  const double product = bandwidth * std::chrono::duration<double>(delay + per_piece).count();

  PathEstimate path;
  std::deque<std::pair<PathEstimate::Ticket, Time>> in_flight;
  Time now = Time() + 1h;
  for (Time link_free = now, end = now + 12 * (delay + per_piece); now < end;
       in_flight.pop_front()) {
    while (in_flight.size() * kPiece < std::max(path.window(), kPiece)) {
      link_free = std::max(link_free, now) + per_piece;
      in_flight.emplace_back(path.begin(now), link_free + delay);
    }
    now = in_flight.front().second;
    path.end(in_flight.front().first, kPiece, now);
  }
  RC_ASSERT(path.rate() > 0.9 * bandwidth && path.rate() < 1.1 * bandwidth);
  RC_ASSERT(static_cast<double>(path.window()) > product);
  RC_ASSERT(static_cast<double>(path.window()) < 4 * product);
}

TEST(CompressionPolicy, ComparesTheLinkWithWhatTheThreadsHaveShown) {
  compression::Policy policy(2);
  EXPECT_TRUE(policy.outruns(125e6));
  EXPECT_FALSE(policy.outruns(1250e6));
  for (int i = 0; i < 50; ++i) policy.on_tried(1'000'000, 500'000, 50ms);
  EXPECT_FALSE(policy.outruns(125e6));
  EXPECT_TRUE(policy.outruns(30e6));
  EXPECT_EQ(policy.effort_for(30e6), compression::Effort::kHasty);
  EXPECT_EQ(policy.effort_for(3e6), compression::Effort::kThorough);
}

TEST(CompressionPolicy, SeldomTriesNoiseButNoticesWhenItEnds) {
  compression::Policy policy(2);
  const auto tries_in = [&](int pieces, std::uint64_t compressed) {
    int tries = 0;
    for (int i = 0; i < pieces; ++i) {
      if (policy.takes_next()) ++tries, policy.on_tried(1000, compressed, 1us);
    }
    return tries;
  };
  EXPECT_LT(tries_in(100, 1000), 16);
  EXPECT_GT(tries_in(100, 500), 90);
}

}  // namespace
}  // namespace verbena
