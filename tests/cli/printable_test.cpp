#include "cli/printable.hpp"

#include <algorithm>

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

namespace verbena::cli {
namespace {

TEST(Printable, KeepsTextInAnyScript) { EXPECT_EQ(printable("a é 記 🌿"), "a é 記 🌿"); }

TEST(Printable, EscapesWhatATerminalWouldObey) {
  EXPECT_EQ(printable("a\n\x1b[2J\x7f"), R"(a\x0a\x1b[2J\x7f)");
  EXPECT_EQ(printable("\xc2\x9b"), R"(\xc2\x9b)");
}

TEST(Printable, EscapesBrokenSequences) {
  EXPECT_EQ(printable("\xe8\xa8"), R"(\xe8\xa8)");
  EXPECT_EQ(printable("\xc0\x8a"), R"(\xc0\x8a)");
  EXPECT_EQ(printable("\xed\xa0\x80"), R"(\xed\xa0\x80)");
}

RC_GTEST_PROP(Printable, LeavesNoControlAndNothingMoreToEscape, (const std::string& text)) {
  const std::string shown = printable(text);
  RC_ASSERT(std::ranges::none_of(shown, [](unsigned char byte) { return byte < ' '; }));
  RC_ASSERT(printable(shown) == shown);
}

}  // namespace
}  // namespace verbena::cli
