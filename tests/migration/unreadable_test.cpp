// Pages that the workload makes unreadable while they move.

#include "migration/trip.hpp"

namespace verbena::test {
namespace {

class Unreadable : public testing::TestWithParam<Mode> {
 protected:
  void SetUp() override {
    if (GetParam() != Mode::kPrecopy && !kernel::has_userfaultfd()) {
      GTEST_SKIP() << "the kernel forbids userfaultfd";
    }
    trip.send_options.max_bandwidth = 100 * kMiB;
    trip.destination.resume = [this] { touch(&trip.to.bytes()[3 * kMiB]); };
  }

  // Once the regions have been checked, and before a page is read.
  void at_the_start(std::function<void()> act) {
    trip.destination.place = [this, act = std::move(act)](auto) { return act(), trip.places; };
  }

  Trip trip{GetParam()};
  std::byte* const page = &trip.from.bytes()[3 * kMiB];
};

INSTANTIATE_TEST_SUITE_P(Each, Unreadable, testing::Values(Mode::kPrecopy, Mode::kPostcopy));

TEST_P(Unreadable, AProtectedPageArrivesAllTheSame) {
  at_the_start([&] { EXPECT_EQ(mprotect(page, kPage, PROT_NONE), 0); });
  ASSERT_TRUE(trip.succeeds());
  ASSERT_EQ(mprotect(page, kPage, PROT_READ), 0);
  EXPECT_TRUE(same(trip.to.bytes(), trip.from.bytes()));
}

TEST_P(Unreadable, SoDoPagesWhoseProtectionKeepsChanging) {
  std::jthread barrier;
  at_the_start([&] {
    barrier = std::jthread([&](const std::stop_token& stop) {
      while (!stop.stop_requested()) {
        for (const int rights : {PROT_NONE, PROT_READ}) mprotect(page, 16 * kPage, rights);
      }
    });
  });
  ASSERT_TRUE(trip.succeeds());
  barrier = {};
  EXPECT_TRUE(same(trip.to.bytes(), trip.from.bytes()));
}

// That is zeros in private memory, and the old bytes in shared memory.
TEST_P(Unreadable, AGuardArrivesAsWhatRemovingItWouldLeave) {
  if (!kernel::shows_guard_pages()) GTEST_SKIP() << "the kernel does not show guard pages";
  for (const Kind kind : {Kind::kAnonymous, Kind::kMemfd}) {
    const Memory from(4 * kMiB, kind);
    fill(from.bytes());
    std::byte* const guard = &from.bytes()[3 * kMiB];
    trip.source.regions = {{"ram", from.bytes()}};
    at_the_start([&] { EXPECT_EQ(madvise(guard, kPage, kernel::kInstallGuard), 0); });
    ASSERT_TRUE(trip.succeeds());
    ASSERT_EQ(madvise(guard, kPage, kernel::kRemoveGuard), 0);
    EXPECT_TRUE(same(trip.to.bytes(), from.bytes()));
  }
}

TEST(Regions, APagePastTheEndOfItsFileFailsTheMigrationAndNotTheSource) {
  const UniqueFd file(memfd_create("test", MFD_CLOEXEC));
  ASSERT_EQ(ftruncate(file.get(), 3 * kMiB), 0);
  Trip trip;
  ASSERT_NE(mmap(trip.from.bytes().data(), 4 * kMiB, PROT_READ | PROT_WRITE,
                 MAP_PRIVATE | MAP_FIXED, file.get(), 0),
            MAP_FAILED);
  trip.run();
  EXPECT_TRUE(ended(trip.sent, Status::kFailed, ErrorCode::kInvalidArgument,
                    "cannot be read at byte 3145728"));
  EXPECT_TRUE(trip.source_carries_on());
}

}  // namespace
}  // namespace verbena::test
