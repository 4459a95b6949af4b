#include "tunnel/ring.hpp"

#include <gtest/gtest.h>
#include <rapidcheck.h>

namespace verbena::tunnel {
namespace {

TEST(Ring, PartsNeverOverlapAndLittleIsWasted) {
  EXPECT_TRUE(rc::check([](const std::vector<std::pair<bool, std::uint8_t>>& steps) {
    constexpr std::size_t kCapacity = 600;
    Ring ring(kCapacity);
    std::deque<std::pair<std::size_t, std::size_t>> held;
    std::size_t used = 0;
    for (const auto& [releases, number] : steps) {
      const std::size_t size = number + 1;
      if (releases && !held.empty()) {
        ring.release_oldest();
        used -= held.front().second - held.front().first;
        held.pop_front();
      } else if (ring.find(size)) {
        const std::size_t start = ring.take(size);
        RC_ASSERT(start + size <= kCapacity);
        for (const auto& [from, to] : held) RC_ASSERT(start >= to || start + size <= from);
        held.emplace_back(start, start + size);
        used += size;
      } else {
        // It wastes less than one part at its end, and less than this one in the gap.
        RC_ASSERT(used + 256 + size > kCapacity);
      }
    }
  }));
}

}  // namespace
}  // namespace verbena::tunnel
