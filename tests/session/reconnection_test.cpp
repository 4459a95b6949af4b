#include "session/reconnection.hpp"

#include <gtest/gtest.h>
#include <rapidcheck.h>

namespace verbena::session {
namespace {

using namespace std::chrono_literals;

TEST(Reconnection, BacksOffAndEndsATimeOutAfterTheLastAdvance) {
  EXPECT_TRUE(rc::check([](const std::vector<std::uint8_t>& flaps) {
    Reconnection reconnection(30s);
    const Time start(1h);
    Time now = start + 5s;
    reconnection.handle_break({start}, true, now);
    for (const std::uint8_t flap : flaps) {
      now += flap * 1ms;
      reconnection.handle_break({now}, false, now);
    }
    int tries = 0;
    for (; now < reconnection.deadline(); ++tries) {
      RC_ASSERT(reconnection.end_of_try(now) <= reconnection.deadline());
      const Time next = reconnection.handle_failed_try(now);
      RC_ASSERT(next > now && next <= now + 500ms);
      now = next;
    }
    RC_ASSERT(reconnection.deadline() == start + 30s && tries < 60);
  }));
}

}  // namespace
}  // namespace verbena::session
