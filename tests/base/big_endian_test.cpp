#include "base/big_endian.hpp"

#include <bit>

#include <gtest/gtest.h>

namespace verbena {
namespace {

TEST(BigEndian, PutsTheMostSignificantByteFirst) {
  using Bytes = std::array<std::uint8_t, 4>;
  EXPECT_EQ(std::bit_cast<Bytes>(Be32(0x01020304)), (Bytes{1, 2, 3, 4}));
  EXPECT_EQ(std::bit_cast<Be32>(Bytes{0xff, 2, 3, 4}).value(), 0xff020304);
}

}  // namespace
}  // namespace verbena
