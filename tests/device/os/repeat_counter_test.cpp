#include "device/os/repeat_counter.hpp"

#include <gmock/gmock.h>
#include <rapidcheck/gtest.h>

namespace verbena::device {
namespace {

RC_GTEST_PROP(RepeatCounter, EveryFindingIsPrintedOrCounted, ()) {
  RepeatCounter counter;
  RepeatCounter::Time now;
  long unreported = 0;
  const auto subtract = [&unreported](const std::vector<std::string>& lines) {
    for (const std::string& line : lines) {
      unreported -= line.starts_with("repeated ") ? std::stol(line.substr(9)) : 1;
    }
  };
  for (int i = *rc::gen::inRange(0, 200); i != 0; --i, ++unreported) {
    now += std::chrono::seconds(*rc::gen::inRange(0, 3));
    const std::string lead = *rc::gen::element<std::string>("wr_id ", "queue pair 0x", "");
    subtract(counter.take(lead + std::to_string(*rc::gen::inRange(0, 20)), now));
  }
  subtract(counter.flush());
  RC_ASSERT(unreported == 0);
}

TEST(RepeatCounter, GivesACountEveryTenSeconds) {
  RepeatCounter counter;
  const RepeatCounter::Time start;
  EXPECT_THAT(counter.take("wr_id 1 fails", start), testing::ElementsAre("wr_id 1 fails"));
  EXPECT_THAT(counter.take("wr_id 2 fails", start + std::chrono::seconds(9)), testing::IsEmpty());
  EXPECT_THAT(counter.take("wr_id 3 fails", start + std::chrono::seconds(10)),
              testing::ElementsAre("repeated 2 more times, last as: wr_id 3 fails"));
}

}  // namespace
}  // namespace verbena::device
