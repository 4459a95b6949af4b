#pragma once

// The wire protocol; docs/protocol.md describes it. A change to it needs a new version or
// capability in session/versions.hpp.
//
//   source                                    destination
//     (with a key: a TLS handshake, after which every frame is sealed)
//     (Label,) Hello, Regions...     ->
//                                    <-       (Wishes,) Welcome
//     (connects the return path and the lanes)
//     Round, Offer...                ->       READs on the lanes       } each round, and once
//                                    <=       Ack...                   } more while paused
//     StatePart..., Finish           ->       (or StateSize, Offer..., Finish)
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
//     RemoteKeys...                  =>       READs on the return path, for faults
//                                    <=       Hint
//     Offer...                       <->      READs on the lanes; Ack...
//                                    <-       Complete
//     Close                          ->
//
// "=" is the return path. Either end may say Abort instead, except the source after its Commit.
// After a break the source connects again, and the exchange goes on from Welcome.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "crypto/derive.hpp"
#include "errors/failure.hpp"
#include "memory/pages.hpp"
#include "memory/size_limit.hpp"
#include "session/messages.hpp"
#include "verbena/report.hpp"

namespace verbena::migration {

using session::Abort;
using session::Close;
using session::kMaxErrorText;
using session::violation;

constexpr std::size_t kMaxRegions = 16384;
constexpr std::size_t kMaxNameSize = 255;
constexpr std::uint32_t kMinPageSize = 4 << 10;
constexpr std::uint32_t kMaxPageSize = 256 << 10;
constexpr std::uint8_t kMaxLanes = 8;
constexpr std::size_t kMaxOffersInFlight = 32;
// Postcopy streams a region in stretches of this size. They are whole huge pages, so that two lanes
// seldom work on the same one.
constexpr std::uint64_t kStretch = 4 << 20;
// Pages are sealed and compressed in extents of at most this size, or of one page.
constexpr std::uint64_t kMaxEncoded = 64 << 10;
// These keep each message within a frame.
constexpr std::size_t kMaxRegionsPerMessage = 32;
constexpr std::size_t kMaxExtents = 128;
constexpr std::size_t kMaxRanges = 512;
constexpr std::size_t kMaxBuckets = 512;
constexpr std::size_t kMaxStatePart = 16000;
constexpr std::size_t kMaxEnclosed = 8 << 10;
constexpr std::uint32_t kMaxPush = 512 << 10;
// On a long path, it pays to gather shorter extents in staging, where they become one READ.
constexpr std::uint64_t kShortExtent = 64 << 10;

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

  std::uint32_t compressed_size = 0;  // If they are compressed. It travels in the offer's annex.
  [[nodiscard]] bool is_plain() const { return !seal && compressed_size == 0; }
  [[nodiscard]] std::uint64_t encoded_size(std::uint64_t plain_size) const {
    return compressed_size != 0 ? compressed_size : plain_size;
  }
};

struct Offer {
  // How its bytes travel. Unless they are read, each extent's address is a place in them.
  enum class Way : std::uint8_t {
    kRead = 1,
    kPushed,    // As the next SEND on the first lane.
    kEnclosed,  // In this message.
    kEnd
  };
  std::uint64_t number = 0;
  std::vector<Extent> extents;
  VERBENA_FIELDS(number, extents)

  // With session::kKnowsAnnexes, these follow in an annex, unless they would say nothing.
  Way way = Way::kRead;
  std::vector<std::byte> enclosed;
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

// Where pages can be read for as long as these connections last.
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

// With session::kKnowsLabels: what the sender calls the whole, such as a file's name.
struct Label {
  std::string name;
  VERBENA_FIELDS(name)
};

// With session::kKnowsAnnexes, before each Welcome.
struct Wishes {
  bool compress = false;
  std::uint8_t pushes = 0;  // How many offers may be pushed, once any has been acknowledged.
  VERBENA_FIELDS(compress, pushes)
};

// With session::kKnowsAnnexes. The state follows in offers, as one more region after the last.
struct StateSize {
  std::uint64_t size = 0;
  VERBENA_FIELDS(size)
};

// A message's first byte is its place in this list, counted from 1.
using Message = std::variant<Hello, Regions, Welcome, Round, Offer, Ack, StatePart, Finish, Ready,
                             Commit, Confirm, Close, Abort, Stale, Switch, Switched, RemoteKeys,
                             Request, Hint, Complete, Label, Wishes, StateSize>;
// The session reads these two itself.
static_assert(std::same_as<std::variant_alternative_t<Close::kType - 1, Message>, Close>);
static_assert(std::same_as<std::variant_alternative_t<Abort::kType - 1, Message>, Abort>);

std::vector<std::byte> encode(const Message& message);
// Checks the form and the limits above; not whether the message fits the migration.
Expected<Message> decode(std::span<const std::byte> bytes);
// For what a session's `receive` gives.
Expected<std::optional<Message>> decode_received(
    const Expected<std::optional<session::Bytes>>& received);

inline tl::unexpected<Failure> out_of_turn() { return violation("a message out of turn"); }

}  // namespace verbena::migration
