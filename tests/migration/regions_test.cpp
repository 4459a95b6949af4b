// What can be moved, and where it can land.

#include <fmt/format.h>

#include "migration/trip.hpp"

namespace verbena::test {
namespace {

UniqueFd empty_file() { return UniqueFd(memfd_create("test", MFD_CLOEXEC | MFD_ALLOW_SEALING)); }

std::vector<std::byte> contents(int fd) {
  std::vector<std::byte> bytes(lseek(fd, 0, SEEK_END));
  EXPECT_EQ(pread(fd, bytes.data(), bytes.size(), 0), bytes.size());
  return bytes;
}

TEST(Regions, ManyOfAnyLengthArriveWithTheirNamesAndLeaveTheirNeighboursAlone) {
  Trip trip;
  trip.source.regions.clear();
  trip.places.clear();
  std::vector<std::byte> expected(4 * kMiB);
  for (std::size_t i = 0, at = 0; i < 100; ++i) {
    const std::size_t size = i * i * 7;
    trip.source.regions.push_back({fmt::format("part {}", i), trip.from.bytes().subspan(at, size)});
    trip.places.push_back({.memory = trip.to.bytes().subspan(at + 3, size)});
    std::ranges::copy(trip.source.regions.back().memory, &expected[at + 3]);
    at += size + 1;
  }
  trip.destination.place = [&](std::span<const RegionInfo> regions) {
    EXPECT_EQ(regions.size(), 100);
    EXPECT_EQ(regions.back().name, "part 99");
    EXPECT_EQ(regions.back().size, 99 * 99 * 7);
    return trip.places;
  };
  trip.source.tracking = Tracking::kAuto;
  trip.source.collect_dirty = [](auto, auto) { return Result<>(); };
  ASSERT_TRUE(trip.succeeds());
  EXPECT_TRUE(same(trip.to.bytes(), expected));
}

TEST(Regions, StateOfAnyLengthArrivesEvenWithNoMemory) {
  for (const std::size_t size : {std::size_t{0}, std::size_t{1}, 3 * kMiB + 1}) {
    Trip trip;
    trip.source.regions.clear();
    trip.places.clear();
    const std::span<const std::byte> state = trip.from.bytes().first(size);
    trip.source.save_state = [&] { return std::vector(state.begin(), state.end()); };
    int loads = 0;
    trip.destination.load_state = [&](std::span<const std::byte> loaded) {
      EXPECT_TRUE(same(loaded, state));
      EXPECT_EQ(trip.resumes_at_destination, 0);
      return ++loads, Result<>();
    };
    ASSERT_TRUE(trip.succeeds());
    EXPECT_EQ(loads, 1);
    EXPECT_EQ(trip.resumes_at_destination, 1);
    EXPECT_EQ(trip.resumes_at_source, 0);
  }
}

TEST(Regions, StatePastTheDestinationsLimitIsRefused) {
  for (const std::size_t size : {40000, 40001}) {
    Trip trip;
    trip.source.save_state = [&] { return std::vector<std::byte>(size); };
    trip.destination.max_state_size = 40000;
    trip.run();
    if (size == trip.destination.max_state_size) {
      EXPECT_TRUE(completed(trip.sent));
    } else {
      EXPECT_TRUE(ended(trip.sent, Status::kFailed, ErrorCode::kRefused, "40000 bytes"));
      EXPECT_TRUE(trip.source_carries_on());
    }
  }
}

TEST(Regions, ZeroPagesAreNotSentPinnedOrNot) {
  for (const bool pin_all : {false, true}) {
    Trip trip;
    trip.receive_options.pin_all = pin_all;
    std::memset(&trip.from.bytes()[kMiB], 0, 2 * kMiB);
    fill(trip.to.bytes(), 5);
    ASSERT_TRUE(trip.succeeds());
    EXPECT_EQ(trip.sent.bytes.payload, 2 * kMiB);
    EXPECT_EQ(trip.sent.pages.zero, 2 * kMiB / kPage);
    EXPECT_EQ(trip.sent.rounds, 1);
    EXPECT_TRUE(same(trip.to.bytes(), trip.from.bytes()));
  }
}

TEST(Regions, HolesInSharedMemoryStayHolesAtBothEnds) {
  const Memory from(64 * kMiB, Kind::kMemfd);
  const Memory to(64 * kMiB, Kind::kMemfd);
  fill(from.bytes().subspan(20 * kMiB, kPage));
  Trip trip;
  trip.source.regions = {{"ram", from.bytes()}};
  trip.places = {{.memory = to.bytes()}};
  const std::uint64_t before = allocated_bytes(from.fd());
  ASSERT_TRUE(trip.succeeds());
  EXPECT_EQ(allocated_bytes(from.fd()), before);
  EXPECT_LE(allocated_bytes(to.fd()), 4 * kMiB);  // An adapter pins the whole chunk.
  EXPECT_TRUE(
      same(to.bytes().subspan(19 * kMiB, 2 * kMiB), from.bytes().subspan(19 * kMiB, 2 * kMiB)));
}

TEST(Files, ArriveIdenticalAndSparse) {
  for (const std::size_t size : {std::size_t{0}, std::size_t{1}, 16 * kMiB + 1}) {
    Trip trip;
    const UniqueFd from = empty_file();
    const UniqueFd to = empty_file();
    ASSERT_EQ(ftruncate(from.get(), static_cast<off_t>(size)), 0);
    std::memset(&trip.from.bytes()[kMiB], 0, kMiB);
    const std::size_t written = std::min(size, 4 * kMiB);
    ASSERT_EQ(pwrite(from.get(), trip.from.bytes().data(), written, static_cast<off_t>(size / 3)),
              written);
    trip.source.regions = {{.name = "file", .file = {from.get(), 0, size}}};
    trip.places = {{.file = {to.get(), 0, size}}};
    ASSERT_TRUE(trip.succeeds());
    EXPECT_EQ(lseek(from.get(), 0, SEEK_CUR), 0);
    EXPECT_LE(allocated_bytes(to.get()), 3 * kMiB + 2 * kPage);
    EXPECT_TRUE(same(contents(to.get()), contents(from.get())));
  }
}

TEST(Files, MemoryLandsInARangeOfAFileThatHeldOtherData) {
  Trip trip;
  const UniqueFd to = empty_file();
  std::vector<std::byte> expected(4 * kMiB + 20, std::byte{9});
  ASSERT_EQ(write(to.get(), expected.data(), expected.size()), expected.size());
  trip.from.discard(kMiB, kMiB);
  trip.places = {{.file = {to.get(), 10, 4 * kMiB}}};
  ASSERT_TRUE(trip.succeeds());
  std::ranges::copy(trip.from.bytes(), &expected[10]);
  EXPECT_TRUE(same(contents(to.get()), expected));
}

TEST(Files, OneThatShrinksIsAnErrorEvenInAHole) {
  for (const bool is_hole : {false, true}) {
    Trip trip;
    const Memory file(16 * kMiB, Kind::kMemfd);
    const Memory to(16 * kMiB);
    fill(file.bytes().first(is_hole ? 8 * kMiB : 16 * kMiB));
    trip.source.regions = {{.name = "file", .file = {file.fd(), 0, 16 * kMiB}}};
    trip.places = {{.memory = to.bytes()}};
    trip.send_options.max_bandwidth = 20 * kMiB;
    trip.send_options.on_progress = [&](const Progress&) {
      EXPECT_EQ(ftruncate(file.fd(), 12 * kMiB), 0);
    };
    trip.run();
    EXPECT_TRUE(ended(trip.sent, Status::kFailed, ErrorCode::kSystem, "region \"file\" shrank"));
    EXPECT_TRUE(ended(trip.received, Status::kFailed, ErrorCode::kPeerFailed, "shrank"));
    EXPECT_TRUE(trip.source_carries_on());
  }
}

TEST(Files, AFullDiskIsNamedAtBothEnds) {
  Trip trip;
  const UniqueFd full(open("/dev/full", O_WRONLY | O_CLOEXEC));
  trip.places = {{.file = {full.get(), 0, 4 * kMiB}}};
  trip.run();
  EXPECT_TRUE(ended(trip.received, Status::kFailed, ErrorCode::kSystem, "No space left"));
  EXPECT_TRUE(ended(trip.sent, Status::kFailed, ErrorCode::kPeerFailed, "No space left"));
}

TEST(Regions, ThoseThatDoNotMatchAreRefusedBeforeThePause) {
  for (const std::size_t count : {1, 2}) {
    Trip trip;
    trip.places.assign(count, {.memory = trip.to.bytes().first(kMiB)});
    trip.run();
    EXPECT_TRUE(ended(trip.sent, Status::kFailed, ErrorCode::kRefused, "not match"));
    EXPECT_TRUE(ended(trip.received, Status::kFailed, ErrorCode::kRefused, "not match"));
    EXPECT_EQ(trip.pauses, 0);
  }
}

TEST(Regions, ImpossibleOnesAreRefusedBeforeConnecting) {
  const Memory memory(4 * kPage);
  const std::span<std::byte> bytes = memory.bytes();
  ASSERT_EQ(mprotect(&bytes[3 * kPage], kPage, PROT_NONE), 0);
  const std::span unmapped(reinterpret_cast<std::byte*>(kPage), kPage);
  const std::vector<std::pair<std::vector<SourceRegion>, std::string>> cases{
      {{{"a", bytes.first(10)}, {"b", bytes.subspan(9, 5)}}, "overlaps"},
      {{{"a\n", bytes.first(10)}, {"a\n", bytes.subspan(10, 5)}}, R"("a\x0a" is named twice)"},
      {{{std::string(256, 'x'), bytes.first(10)}}, "longer than 255"},
      {{{"a", bytes}}, "not readable"},
      {{{"a", unmapped}}, "not all mapped"},
      {{{.name = "a", .file = {.size = 1}}}, "neither memory nor a file"}};
  for (const auto& [regions, words] : cases) {
    const Report report = send({.regions = regions}, "127.0.0.1:1");
    EXPECT_TRUE(ended(report, Status::kFailed, ErrorCode::kInvalidArgument, words));
  }
}

}  // namespace
}  // namespace verbena::test
