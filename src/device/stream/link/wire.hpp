#pragma once

// The frames that two devices exchange, the same on both links.
//
// A link is a reliable byte stream. A frame that is malformed or out of turn closes it. The end
// that dials sends its Offer and, without waiting, kConnect or kHello. The other end answers an
// Offer with its own. If they share no version, it adds kReject and closes.
//
//   by the manager       kConnect ->   <- kAccept or kReject   kReady ->   <- kReady
//   and to end that      <- kDisconnect ->
//   by number            kHello ->     <- kWelcome
//   a short request      kRequest ->
//   a long one           kRequest ->   kRequestData ... ->   kRequestEnd ->
//   the answers          <- kReadData ... or kAtomicResult, for the oldest request; then kAck
//
// Requests are answered in order. After a kNak the responder ignores them until one has kRestart.

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstring>
#include <optional>

#include "base/big_endian.hpp"
#include "device/memory/pieces.hpp"
#include "device/os/addresses.hpp"

namespace verbena::device::wire {

inline constexpr std::uint32_t kMagic = 0x56524244;  // "VRBD"
// A change that a released device would misread takes a capability, or else a new version. The
// opening frames and multicast datagrams come before any agreement, so they never change.
inline constexpr std::uint32_t kOldestVersion = 2;
inline constexpr std::uint32_t kNewestVersion = 2;
// Ends on one host meet under names that start with this, whichever versions they speak.
inline constexpr const char* kLocalPrefix = "2/";
inline constexpr std::uint32_t kCapabilities = 0;  // One bit each. There are none yet.

enum class Kind : std::uint8_t {
  kConnect = 1,
  kAccept,
  kReject,
  kReady,
  kDisconnect,
  kHello,
  kFirstOfTraffic,  // From here on, frames go to a queue pair.
  kWelcome = kFirstOfTraffic,
  kRequest,
  kRequestData,
  kRequestEnd,
  kAck,
  kNak,
  kReadData,
  kAtomicResult,
  kDatagram,
  kQueuePairCall,
  kAckAcross,
  kPadding,  // Zeros, or an Offer as the first frame.
};

// The body of these moves straight between the stream and registered memory.
constexpr bool is_data(Kind kind) { return kind == Kind::kRequestData || kind == Kind::kReadData; }

inline constexpr std::size_t kMaxShortPayload = 8 << 10;
inline constexpr std::size_t kMaxBody = kMaxShortPayload + 256;
inline constexpr std::size_t kMaxDataBody = 512 << 10;

struct Header {
  Be32 kind_and_size;

  static Header of(Kind kind, std::size_t size) {
    return {static_cast<std::uint32_t>(static_cast<std::size_t>(kind) << 24 | size)};
  }
  [[nodiscard]] Kind kind() const { return static_cast<Kind>(kind_and_size.value() >> 24); }
  [[nodiscard]] std::size_t size() const { return kind_and_size.value() & 0xffffff; }
};

struct Greeting {
  Be32 magic = kMagic;
  Be32 version = kOldestVersion;
  friend bool operator==(const Greeting&, const Greeting&) = default;
};

// It travels as padding, which release 0.1 skips. An end that sends none speaks only the version in
// its Greeting, and has no capabilities. Later releases may add fields.
struct Offer {
  Be32 magic = kMagic;
  Be32 oldest = kOldestVersion;
  Be32 newest = kNewestVersion;
  Be32 capabilities = kCapabilities;
};

struct Protocol {
  std::uint32_t version = kOldestVersion;
  std::uint32_t capabilities = 0;
};

// The newest version and the capabilities that both have; nothing if they share no version.
inline std::optional<Protocol> agree(const Offer& a, const Offer& b) {
  const std::uint32_t version = std::min(a.newest.value(), b.newest.value());
  if (version < std::max(a.oldest.value(), b.oldest.value())) return std::nullopt;
  return Protocol{version, a.capabilities.value() & b.capabilities.value()};
}

// One end's wishes for a connection. The private data follows.
struct ConnParams {
  Be32 queue_pair;
  Be32 qkey;
  std::uint8_t queue_pair_type;
  std::uint8_t responder_resources;
  std::uint8_t initiator_depth;
  std::uint8_t flow_control;
  std::uint8_t retry_count;
  std::uint8_t rnr_retry_count;
  std::uint8_t has_shared_queue;
  Gid gid;  // The sender's.
};

struct Connect {
  Greeting greeting;
  Be16 port_space;
  Be16 source_port;
  Gid destination;
  ConnParams params;
};

// The private data follows.
struct Reject {
  Be16 reason;  // As in cm/provider.hpp.
};

// The body of kDisconnect, which release 0.1 neither sends nor reads. On a fabric a queue pair can
// outlive its id. If both ends say that theirs does, the link stays open for them.
struct Disconnect {
  std::uint8_t keeps_queue_pair;
};

struct DomainId {
  Be64 device;
  Be64 inode;
  friend bool operator==(const DomainId&, const DomainId&) = default;
};

// Opens a link to a numbered queue pair or shared receive queue.
struct Hello {
  Greeting greeting;
  Be32 target;
  Be32 source;
  Gid source_gid;
  Gid target_gid;
  std::uint8_t queue_pair_type;
  DomainId domain;  // Between the processes of an XRC domain; otherwise zero.
};

enum class Operation : std::uint8_t { kSend = 1, kWrite, kRead, kCompareSwap, kFetchAdd };

// Followed by Operands, by References, by the whole payload, or by nothing if that comes later.
struct Request {
  static constexpr std::uint8_t kRestart = 1;
  static constexpr std::uint8_t kImmediate = 2;
  static constexpr std::uint8_t kInvalidate = 4;
  static constexpr std::uint8_t kSolicited = 8;
  static constexpr std::uint8_t kByReference = 16;

  Operation operation;
  std::uint8_t flags;
  Be32 length;
  Be64 address;
  Be32 rkey;
  Be32 immediate;  // Or the key to invalidate.
  Be32 shared_queue;

  [[nodiscard]] bool has(std::uint8_t flag) const { return (flags & flag) != 0; }
};

struct Operands {
  Be64 compare_or_add;
  Be64 swap;
};

// Part of a payload that the responder copies from the requester's memory by itself.
struct Reference {
  Be64 address;
  Be32 length;
  Be32 lkey;
};

// A count of zero says only that the responder is at work.
struct Ack {
  Be32 requests;
};

// The body of a queue pair's kWelcome, where it is random, and of kAckAcross: a count that grows by
// one with each request acknowledged on the link. Queue pairs connected by hand have a link for
// each direction, so kAckAcross lets acknowledgements travel with a reply. Their kAck still
// follows.
struct AckTotal {
  Be32 total;
};

inline constexpr std::chrono::seconds kLongestHold(60);

enum class NakCode : std::uint8_t {
  kNotConnected = 1,  // Not yet, at least.
  kGone,
  kNoReceive,
  kHeld,  // No receive either, but trying again costs no RNR retry.
  kInvalidRequest,
  kAccess,
  kOperation,
};

inline constexpr std::size_t kMaxCause = 256;

// Refuses the oldest request. A fatal one may be followed by its cause, as text.
struct Nak {
  // The connection manager's timer of 655 ms, under which requests are retried every 0.64 ms. The
  // low five bits are the code for the latter, and release 0.1 reads only those.
  static constexpr std::uint8_t kManagersTimer = 32 + 12;

  NakCode code;
  std::uint8_t rnr_timer;
};

// The payload follows.
struct Datagram {
  Be32 source;
  Be32 qkey;
  Be32 immediate;
  Gid source_gid;
  Gid target_gid;
  Be32 flow_label;
  std::uint8_t traffic_class;
  std::uint8_t hop_limit;
  std::uint8_t flags;  // Those of a Request.
};

template <class Message>
Bytes bytes_of(const Message& message) {
  static_assert(alignof(Message) == 1);
  return std::as_bytes(std::span(&message, 1));
}

// Takes a message off the front of `bytes`, if it is all there.
template <class Message>
std::optional<Message> take(Bytes& bytes) {
  static_assert(alignof(Message) == 1);
  if (bytes.size() < sizeof(Message)) return std::nullopt;
  Message message;
  std::memcpy(static_cast<void*>(&message), bytes.data(), sizeof message);
  bytes = bytes.subspan(sizeof message);
  return message;
}

}  // namespace verbena::device::wire
