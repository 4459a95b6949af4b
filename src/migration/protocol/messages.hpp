#pragma once

// The wire protocol; docs/protocol.md describes it. Any change to it takes a new version.
//
//   source                                    destination
//     (with a key: a TLS handshake, after which every frame is sealed)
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
// To end in postcopy instead:
//
//     Stale..., Switch               ->
//                                    <-       Switched
//     Round, Stale..., StatePart..., Finish ->
//     Offer                          <=>      Request                  } from here on, for faults
//                                    <-       Ready
//     Commit                         ->
//                                    <-       Confirm
//     Keys...                        =>       READs on the return path, for faults
//                                    <=       Hint
//     Offer...                       <->      READs on the lanes; Ack...
//                                    <-       Complete
//     Close                          ->
//
// "=" is the return path. Either end may say Abort instead, except the source after its Commit.
// After a break the source connects again, and the exchange goes on from Welcome.

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <variant>
#include <vector>

#include "crypto/derive.hpp"
#include "memory/pages.hpp"
#include "memory/size_limit.hpp"
#include "verbena/report.hpp"

namespace verbena::migration {

constexpr std::uint16_t kProtocolVersion = 1;

constexpr std::size_t kMaxRegions = 16384;
constexpr std::size_t kMaxNameSize = 255;
constexpr std::uint32_t kMinPageSize = 4 << 10;
constexpr std::uint32_t kMaxPageSize = 256 << 10;
constexpr std::uint8_t kMaxLanes = 8;
constexpr std::size_t kMaxOffersInFlight = 32;
// Postcopy streams a region in stretches of this size. They are whole huge pages, so that two lanes
// seldom work on the same one.
constexpr std::uint64_t kStretch = 4 << 20;
// Pages are sealed in extents of at most this size, or of one page.
constexpr std::uint64_t kMaxSealed = 64 << 10;
// These keep each message within a frame.
constexpr std::size_t kMaxRegionsPerMessage = 32;
constexpr std::size_t kMaxExtents = 128;
constexpr std::size_t kMaxRanges = 512;
constexpr std::size_t kMaxBuckets = 512;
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
  enum class Purpose : std::uint8_t { kControl = 1, kReturnPath, kLane, kQuestion, kResume, kEnd };
  Purpose purpose = Purpose::kControl;
  MigrationId migration{};
  // For kQuestion, the attempt; else the link, which is 0 at first and grows with each kResume.
  std::uint32_t number = 0;
  bool has_key = false;
  bool encrypts_pages = false;
  std::uint32_t serial = 0;  // Grows with each connection, so that none can be replayed.
  crypto::Tag proof{};       // Over all of the above.
  VERBENA_FIELDS(purpose, migration, number, has_key, encrypts_pages, serial, proof)
};

// A question is answered by rejecting it.
enum class Answer : std::uint8_t {
  kAccepted = 1,
  kOtherVersion,
  kBusy,
  kUnknownMigration,
  kCommitted,  // The workload runs at the destination, which still lacks pages.
  kNotCommitted,
  kCompleted,
  kNeedsKey,
  kHasNoKey,
  kWrongKey,
  kOtherEncryption,
  kEnd
};

// The private data of an acceptance or a rejection.
struct Reply {
  Answer answer = Answer::kAccepted;
  crypto::Tag proof{};  // Over the greeting and the answer.
  VERBENA_FIELDS(answer, proof)
};

struct Hello {
  enum class Postcopy : std::uint8_t { kNever = 1, kIfNeeded, kAtOnce, kEnd };
  std::uint32_t page_size = 0;
  std::uint32_t region_count = 0;
  bool pin_all = false;
  Postcopy postcopy = Postcopy::kNever;
  VERBENA_FIELDS(page_size, region_count, pin_all, postcopy)
};

struct RegionEntry {
  std::string name;
  std::uint64_t size = 0;
  std::uint32_t skew = 0;  // As in memory::PageGrid.
  std::uint32_t granule_pages = 1;
  VERBENA_FIELDS(name, size, skew, granule_pages)
};

struct Regions {
  std::vector<RegionEntry> entries;
  VERBENA_FIELDS(entries)
};

struct Welcome {
  std::uint8_t lanes = 0;
  bool pin_all = false;
  bool allows_postcopy = false;
  std::string obstacle;  // Why not, if the source would have liked to.
  VERBENA_FIELDS(lanes, pin_all, allows_postcopy, obstacle)
};

// Sent only when every earlier offer is acknowledged, so an old copy never lands after a new one.
struct Round {
  bool is_paused = false;
  std::uint64_t size = 0;  // This and the next are only for showing progress.
  std::uint64_t dirty_rate = 0;
  VERBENA_FIELDS(is_paused, size, dirty_rate)
};

struct Seal {
  std::uint64_t nonce = 0;
  std::uint32_t round = 0;
  crypto::Tag tag{};
  VERBENA_FIELDS(nonce, round, tag)
};

struct Extent {
  enum class Kind : std::uint8_t { kData = 1, kZero, kEnd };
  Kind kind = Kind::kZero;
  std::uint32_t region = 0;
  memory::PageRun pages;
  std::uint64_t address = 0;  // For kData: where its bytes can be read, until the acknowledgement.
  std::uint32_t rkey = 0;
  std::optional<Seal> seal;  // If those bytes are encrypted.
  VERBENA_FIELDS(kind, region, pages.first, pages.count, address, rkey, seal)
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

struct PageRange {
  std::uint32_t region = 0;
  memory::PageRun pages;
  VERBENA_FIELDS(region, pages.first, pages.count)
};

// The destination's copies of these pages are out of date.
struct Stale {
  std::vector<PageRange> ranges;
  VERBENA_FIELDS(ranges)
};

struct Switch {
  VERBENA_FIELDS()
};

struct Switched {
  VERBENA_FIELDS()
};

// Where pages can be read for as long as this link lasts.
struct RemoteKeys {
  std::vector<Extent> extents;
  VERBENA_FIELDS(extents)
};

// A thread waits for this page, or hugetlb page.
struct Request {
  PageRange range;
  VERBENA_FIELDS(range)
};

// A thread has waited for this page, and its neighbours may be next.
struct Hint {
  PageRange range;
  VERBENA_FIELDS(range)
};

// Every page is in place. Only the destination knows which of them it had to read.
struct Complete {
  struct Bucket {
    std::uint64_t below_nanoseconds = 0;
    std::uint64_t count = 0;
    VERBENA_FIELDS(below_nanoseconds, count)
  };
  PageCounts pages;
  std::uint64_t payload = 0;
  std::uint64_t blocked_nanoseconds = 0;
  std::vector<Bucket> faults;
  VERBENA_FIELDS(pages.normal, pages.zero, pages.requested, payload, blocked_nanoseconds, faults)
};

#undef VERBENA_FIELDS

// A message's first byte is its place in this list, counted from 1.
using Message = std::variant<Hello, Regions, Welcome, Round, Offer, Ack, StatePart, Finish, Ready,
                             Commit, Confirm, Close, Abort, Stale, Switch, Switched, RemoteKeys,
                             Request, Hint, Complete>;

std::vector<std::byte> encode(const Message& message);
// Checks the form and the limits above; not whether the message fits the migration.
Result<Message> decode(std::span<const std::byte> bytes);

std::vector<std::byte> encode(const Greeting& greeting);
std::vector<std::byte> encode(const Reply& reply);
// Private data may be padded. Another version of Verbena gives ErrorCode::kUnsupported.
Result<Greeting> decode_greeting(std::span<const std::byte> bytes);
Result<Reply> decode_reply(std::span<const std::byte> bytes);

// The error for a peer that has sent `what`.
tl::unexpected<Error> violation(std::string_view what);

}  // namespace verbena::migration
