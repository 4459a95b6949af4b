// The resources that a migration takes, and gives back.

#include <filesystem>
#include <fstream>

#include "migration/trip.hpp"

namespace verbena::test {
namespace {

using Bounds = WithPostcopy<testing::Test>;

std::ptrdiff_t entries_in(const char* folder) {
  return std::distance(std::filesystem::directory_iterator(folder), {});
}

// Those of the engine and the device. The allocator and the thread library keep theirs for reuse,
// and never ask to leave one out of a fork or to share it.
int engines_mappings() {
  std::ifstream maps("/proc/self/smaps");
  int count = 0;
  for (std::string line; std::getline(maps, line);) {
    count += line.starts_with("VmFlags:") &&
             (line.find(" dc") != std::string::npos || line.find(" sh") != std::string::npos);
  }
  return count;
}

struct Resources {
  std::ptrdiff_t threads = entries_in("/proc/self/task");
  std::ptrdiff_t descriptors = entries_in("/proc/self/fd");
  int mappings = engines_mappings();
  friend std::ostream& operator<<(std::ostream& out, const Resources& it) {
    return out << it.threads << " threads, " << it.descriptors << " descriptors, " << it.mappings
               << " mappings";
  }
};

// Odd ones fail or are cancelled, each in another way.
void migrate_once(int number, const std::string& address) {
  Trip trip(number % 3 == 0 ? Mode::kPostcopy : Mode::kPrecopy);
  trip.listen_at = address;
  trip.source.tracking = number % 5 == 0 ? Tracking::kNone : Tracking::kAuto;
  trip.source.writes_only_in_user_mode = true;
  if (number % 7 < 3) trip.send_options.key = trip.receive_options.key = Key::generate().value();
  const auto refuse = [](auto...) { return fail(ErrorCode::kApplication, "no"); };
  if (number % 10 == 1) trip.destination.place = refuse;
  if (number % 10 == 3) trip.source.save_state = refuse;
  if (number % 10 == 5) trip.destination.load_state = refuse;
  if (number % 10 == 7) {
    trip.source.pause = [&] { return trip.cancel_sender.request_stop(), Result<>(); };
  }
  if (number % 10 == 9) {
    trip.destination.load_state = [&](auto) {
      return trip.cancel_receiver.request_stop(), Result<>();
    };
  }
  EXPECT_EQ(static_cast<bool>(trip.succeeds()), number % 2 == 0) << number;
}

TEST_F(Bounds, AHundredMigrationsOnOnePortLeaveNothingBehind) {
  const std::string address = free_address();
  migrate_once(0, address);  // The device's own thread starts, and stays.
  // A joined thread leaves /proc a moment later, and the device closes links in the background.
  const auto settled = [](const std::function<bool(const Resources&)>& is_right) {
    const auto deadline = std::chrono::steady_clock::now() + 10s;
    while (!is_right({}) && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
    return Resources{};
  };
  const Resources before;
  for (int number = 1; number <= 100; ++number) migrate_once(number, address);
  const auto is_no_more = [&](const Resources& now) {
    return now.threads <= before.threads && now.descriptors <= before.descriptors &&
           now.mappings <= before.mappings;
  };
  const Resources after = settled(is_no_more);
  EXPECT_TRUE(is_no_more(after)) << after << ", after " << before;
}

TEST(HugePages, AreUsedOnlyWhereTheDataIsDense) {
  if (!kernel::has_transparent_huge_pages()) GTEST_SKIP() << "the kernel has none";
  for (const bool is_asked_for : {false, true}) {
    const Memory from(256 * kMiB);
    const Memory to(256 * kMiB);
    madvise(from.bytes().data(), 256 * kMiB, MADV_NOHUGEPAGE);
    madvise(to.bytes().data(), 256 * kMiB, MADV_DONTDUMP);  // It then joins no neighbour.
    if (is_asked_for) madvise(to.bytes().data(), 256 * kMiB, MADV_HUGEPAGE);
    for (std::size_t at = 0; at < 256 * kMiB; at += 3 * kMiB) fill(from.bytes().subspan(at, kPage));
    fill(from.bytes().subspan(100 * kMiB, 32 * kMiB));
    Trip trip;
    trip.source.regions = {{"ram", from.bytes()}};
    trip.places = {{.memory = to.bytes()}};
    Areas areas;
    trip.source.pause = [&] { return areas = areas_in(to.bytes()), Result<>(); };
    ASSERT_TRUE(trip.succeeds());
    EXPECT_LE(areas.resident_kib, 38 << 10);
    EXPECT_GE(areas.huge_kib, 16 << 10);  // The kernel may be short of some.
    EXPECT_EQ(areas_in(to.bytes()).count, 1) << "mremap needs it in one piece";
    EXPECT_TRUE(same(to.bytes(), from.bytes()));
  }
}

TEST_F(Bounds, MoreThanTheLargestSizeIsRefusedBeforeAnythingIsPlaced) {
  for (const std::uint64_t over : {0, 1}) {
    Trip trip;
    trip.destination.max_size = 4 * kMiB - over;
    int placings = 0;
    trip.destination.place = [&](auto) { return ++placings, trip.places; };
    trip.run();
    EXPECT_EQ(placings, 1 - over);
    EXPECT_TRUE(over == 0 ? completed(trip.sent)
                          : ended(trip.sent, Status::kFailed, ErrorCode::kRefused, "`max_size`"));
  }
}

}  // namespace
}  // namespace verbena::test
