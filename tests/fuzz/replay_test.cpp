// Runs each target on its seeds and on its folder of the corpus.

#include <filesystem>
#include <fstream>

#include <gtest/gtest.h>

#include "fuzz/target.hpp"

namespace verbena::fuzz {
namespace {

namespace fs = std::filesystem;

class Replay : public testing::TestWithParam<std::string> {
  void SetUp() override {
    static const bool is_isolated = enter_own_network();
    if (!is_isolated) GTEST_SKIP() << "the kernel allows no network namespace";
  }
};

TEST_P(Replay, KeepsEveryPromise) {
  const Target& target = targets().at(GetParam());
  EXPECT_GT(std::ranges::count_if(target.seeds(), target.run), 0);

  const fs::path folder = fs::path(VERBENA_CORPUS) / GetParam();
  if (!fs::exists(folder)) return;
  for (const fs::path& file : fs::directory_iterator(folder)) {
    Bytes input(fs::file_size(file));
    ASSERT_TRUE(std::ifstream(file).read(reinterpret_cast<char*>(input.data()), std::ssize(input)));
    std::fprintf(stderr, "%s\n", file.c_str());  // A broken promise ends the process.
    target.run(input);
  }
}

std::vector<std::string> target_names() {
  std::vector<std::string> names;
  for (const auto& [name, target] : targets()) names.push_back(name);
  return names;
}

INSTANTIATE_TEST_SUITE_P(Fuzz, Replay, testing::ValuesIn(target_names()),
                         [](const auto& test) { return test.param; });

}  // namespace
}  // namespace verbena::fuzz
