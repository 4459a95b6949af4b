#pragma once

// The wire protocol; docs/protocol.md describes it. Any change to it takes a new version.
//
//   source                                    destination
//     Hello, Regions...              ->
//                                    <-       Welcome
//     (connects the return path and the lanes)
//     Round, Offer...                ->       READs on the lanes       } each round, and once
//                                    <=       Ack...                   } more while paused
//     StatePart..., Finish           ->
//                                    <=       Ready
//     Commit                         ->
//                                    <-       Confirm
//     Close                          ->
//
// "<=" is the return path. Either end may say Abort instead, except after its Commit or Confirm.

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <variant>
#include <vector>

#include "memory/pages.hpp"
#include "verbena/error.hpp"

namespace verbena::migration {

constexpr std::uint16_t kProtocolVersion = 1;

constexpr std::size_t kMaxRegions = 16384;
constexpr std::size_t kMaxNameSize = 255;
constexpr std::uint64_t kMaxTotalSize = std::uint64_t{16} << 40;
constexpr std::uint32_t kMinPageSize = 4 << 10;
constexpr std::uint32_t kMaxPageSize = 256 << 10;
constexpr std::uint8_t kMaxLanes = 8;
constexpr std::size_t kMaxOffersInFlight = 32;
// These keep each message within a frame.
constexpr std::size_t kMaxRegionsPerMessage = 32;
constexpr std::size_t kMaxExtents = 128;
constexpr std::size_t kMaxStatePart = 16000;
constexpr std::size_t kMaxErrorText = 1000;

// Each structure lists its fields in the order in which they travel. Enumerations start at 1.
#define VERBENA_FIELDS(...)                       \
  auto fields() { return std::tie(__VA_ARGS__); } \
  [[nodiscard]] auto fields() const { return std::tie(__VA_ARGS__); }

// Random, and chosen by the source. It ties further connections to the first.
using MigrationId = std::array<std::uint64_t, 2>;

// The private data of a connection request.
struct Greeting {
  enum class Purpose : std::uint8_t { kControl = 1, kReturnPath, kLane, kQuestion, kEnd };
  Purpose purpose = Purpose::kControl;
  MigrationId migration{};
  std::uint32_t attempt = 0;  // For kQuestion: was this attempt committed?
  VERBENA_FIELDS(purpose, migration[0], migration[1], attempt)
};

// The private data of an acceptance or a rejection. A question is answered by rejecting it.
enum class Answer : std::uint8_t {
  kAccepted = 1,
  kOtherVersion,
  kBusy,
  kUnknownMigration,
  kCommitted,
  kNotCommitted,
  kEnd
};

struct Hello {
  std::uint32_t page_size = 0;
  std::uint32_t region_count = 0;
  bool pin_all = false;
  VERBENA_FIELDS(page_size, region_count, pin_all)
};

struct RegionEntry {
  std::string name;
  std::uint64_t size = 0;
  std::uint32_t skew = 0;  // As in memory::PageGrid.
  VERBENA_FIELDS(name, size, skew)
};

struct Regions {
  std::vector<RegionEntry> entries;
  VERBENA_FIELDS(entries)
};

struct Welcome {
  std::uint8_t lanes = 0;
  bool pin_all = false;
  VERBENA_FIELDS(lanes, pin_all)
};

// Sent only when every earlier offer is acknowledged, so an old copy never lands after a new one.
struct Round {
  bool is_paused = false;
  std::uint64_t size = 0;  // This and the next are only for showing progress.
  std::uint64_t dirty_rate = 0;
  VERBENA_FIELDS(is_paused, size, dirty_rate)
};

struct Extent {
  enum class Kind : std::uint8_t { kData = 1, kZero, kEnd };
  Kind kind = Kind::kZero;
  std::uint32_t region = 0;
  memory::PageRun pages;
  std::uint64_t address = 0;  // For kData: where its bytes can be read, until the acknowledgement.
  std::uint32_t key = 0;
  VERBENA_FIELDS(kind, region, pages.first, pages.count, address, key)
};

struct Offer {
  std::uint64_t number = 0;
  std::vector<Extent> extents;
  VERBENA_FIELDS(number, extents)
};

struct Ack {
  std::vector<std::uint64_t> offers;
  VERBENA_FIELDS(offers)
};

struct StatePart {
  std::vector<std::byte> bytes;
  VERBENA_FIELDS(bytes)
};

struct Finish {
  std::uint32_t attempt = 0;
  std::uint64_t state_size = 0;
  VERBENA_FIELDS(attempt, state_size)
};

struct Ready {
  std::uint32_t attempt = 0;
  VERBENA_FIELDS(attempt)
};

struct Commit {
  std::uint32_t attempt = 0;
  std::uint64_t paused_microseconds = 0;  // So far; the two ends share no clock.
  VERBENA_FIELDS(attempt, paused_microseconds)
};

struct Confirm {
  std::uint32_t attempt = 0;
  VERBENA_FIELDS(attempt)
};

struct Close {
  VERBENA_FIELDS()
};

struct Abort {
  enum class Reason : std::uint8_t { kFailed = 1, kRefused, kCancelled, kEnd };
  Reason reason = Reason::kFailed;
  std::string text;
  VERBENA_FIELDS(reason, text)
};

#undef VERBENA_FIELDS

// A message's first byte is its place in this list, counted from 1.
using Message = std::variant<Hello, Regions, Welcome, Round, Offer, Ack, StatePart, Finish, Ready,
                             Commit, Confirm, Close, Abort>;

std::vector<std::byte> encode(const Message& message);
// Checks the form and the limits above; not whether the message fits the migration.
Result<Message> decode(std::span<const std::byte> bytes);

std::vector<std::byte> encode(const Greeting& greeting);
std::vector<std::byte> encode(Answer answer);
// Private data may be padded. Another version of Verbena gives ErrorCode::kUnsupported.
Result<Greeting> decode_greeting(std::span<const std::byte> bytes);
Result<Answer> decode_answer(std::span<const std::byte> bytes);

// The error for a peer that has sent `what`.
tl::unexpected<Error> violation(std::string_view what);

}  // namespace verbena::migration
