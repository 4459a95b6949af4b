// Where Soft-RoCE does not do what a test expects. On it, these tests are left out; with
// --only-differences they alone are run, and each of them should fail.

#include <array>
#include <cstdio>
#include <string>
#include <string_view>

#include "device/node.hpp"

namespace {

struct Difference {
  std::string_view tests;
  std::string_view reason;
};

constexpr std::array kDifferences = std::to_array<Difference>({
    {"Xrc.*", "Soft-RoCE has no XRC"},
});

}  // namespace

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  if (argc == 2 && std::string_view(argv[1]) == "--soft-roce") {
    std::string filter = GTEST_FLAG_GET(filter) + "-";
    for (const Difference& difference : kDifferences) {
      std::printf("differs: %s: %s\n", difference.tests.data(), difference.reason.data());
      filter += std::string(difference.tests) + ":";
    }
    GTEST_FLAG_SET(filter, filter);
  }
  return RUN_ALL_TESTS();
}
