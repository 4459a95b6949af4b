#pragma once

// RoCE v2 on the wire: InfiniBand's transport packets, each in one UDP datagram to port 4791.
//
//   IP | UDP | base transport header | extended headers | payload | padding | ICRC
//
// Each `for_each_field` below lists a layout, with widths in bits, most significant first. The same
// list serves for reading and for writing. The names in capitals are those of the InfiniBand
// specification, volume 1, chapters 9 and 12. icrc.hpp has the checksum.

#include <array>
#include <cstdint>
#include <optional>

#include "device/memory/pieces.hpp"
#include "device/os/addresses.hpp"

namespace verbena::device::roce {

inline constexpr std::uint16_t kUdpPort = 4791;
inline constexpr std::size_t kBaseHeaderSize = 12;
inline constexpr std::size_t kIcrcSize = 4;
inline constexpr std::size_t kMaxPayload = 4096;
// The most that a packet with a payload has besides: the BTH, XRCETH, RETH, ImmDt and ICRC.
inline constexpr std::size_t kMaxOverhead = kBaseHeaderSize + 4 + 16 + 4 + kIcrcSize;
inline constexpr std::size_t kMaxPacket = kMaxPayload + kMaxOverhead;

// Why a packet is dropped, for `--check`. Null if it is taken.
using Drop = const char*;

// ---- Transport packets ----

// The top three bits of an opcode.
enum class Service : std::uint8_t { kRc = 0, kUc = 1, kUd = 3, kCongestion = 4, kXrc = 5 };

enum class Operation : std::uint8_t {
  kSend,
  kWrite,
  kRead,
  kCompareSwap,
  kFetchAdd,
  kReadResponse,
  kAcknowledge,
  kAtomicAcknowledge,
  kCongestionNotice,  // CNP
  kReserved,
};

// A message longer than the path MTU is cut into a first packet, middle ones and a last one.
enum class Position : std::uint8_t { kMiddle = 0, kFirst = 1, kLast = 2, kOnly = 3 };
// What the last packet of a message may add.
enum class Extra : std::uint8_t { kNone, kImmediate, kInvalidate };

struct Opcode {
  Operation operation = Operation::kAcknowledge;
  Position position = Position::kOnly;
  Extra extra = Extra::kNone;
  friend constexpr bool operator==(const Opcode&, const Opcode&) = default;
};

// By the low five bits. UC has the first twelve, and UD only numbers 4 and 5. A CNP is 0x81.
inline constexpr auto kOpcodes = [] {
  using enum Operation;
  using enum Position;
  using enum Extra;
  return std::to_array<Opcode>({
      {kSend, kFirst},
      {kSend, kMiddle},
      {kSend, kLast},
      {kSend, kLast, kImmediate},
      {kSend, kOnly},
      {kSend, kOnly, kImmediate},
      {kWrite, kFirst},
      {kWrite, kMiddle},
      {kWrite, kLast},
      {kWrite, kLast, kImmediate},
      {kWrite, kOnly},
      {kWrite, kOnly, kImmediate},
      {kRead},
      {kReadResponse, kFirst},
      {kReadResponse, kMiddle},
      {kReadResponse, kLast},
      {kReadResponse, kOnly},
      {kAcknowledge},
      {kAtomicAcknowledge},
      {kCompareSwap},
      {kFetchAdd},
      {kReserved},
      {kSend, kLast, kInvalidate},
      {kSend, kOnly, kInvalidate},
  });
}();

// What a responder says of the packet that an acknowledgement names. All before it have been done.
enum class Syndrome : std::uint8_t { kAck = 0, kReceiverNotReady = 1, kNak = 3 };
enum class NakCode : std::uint8_t {
  kSequenceError,
  kInvalidRequest,
  kAccessError,
  kOperationError
};
// In an ACK, in place of a count of posted receives.
inline constexpr std::uint8_t kNoCreditCount = 31;

struct Packet : Opcode {
  Service service = Service::kRc;
  bool is_solicited = false;
  bool asks_for_ack = false;
  std::uint32_t destination = 0;  // A queue pair.
  std::uint32_t psn = 0;          // The packet sequence number.

  std::uint32_t qkey = 0;
  std::uint32_t source = 0;        // A datagram's queue pair.
  std::uint32_t shared_queue = 0;  // An XRC receive queue.
  std::uint64_t address = 0;
  std::uint32_t rkey = 0;
  std::uint32_t length = 0;  // Of the whole WRITE or READ.
  std::uint64_t swap_or_add = 0;
  std::uint64_t compare = 0;
  Syndrome syndrome = Syndrome::kAck;
  std::uint8_t detail = 0;  // A credit count, an RNR timer or a NakCode, as the syndrome says.
  std::uint32_t msn = 0;    // The message sequence number: how many the responder has finished.
  std::uint64_t original = 0;
  std::uint32_t immediate = 0;  // Or the key to invalidate.

  std::uint32_t payload_size = 0;
  const std::byte* payload = nullptr;  // Only in a packet that has arrived.

  [[nodiscard]] bool is_first() const { return (static_cast<int>(position) & 1) != 0; }
  [[nodiscard]] bool is_last() const { return (static_cast<int>(position) & 2) != 0; }
  [[nodiscard]] bool is_request() const { return operation <= Operation::kFetchAdd; }
  // Its answer brings data.
  [[nodiscard]] bool fetches() const { return is_request() && operation >= Operation::kRead; }
  [[nodiscard]] bool is_atomic() const { return fetches() && operation != Operation::kRead; }
  [[nodiscard]] bool has_payload() const {
    return operation <= Operation::kWrite || operation == Operation::kReadResponse;
  }
  [[nodiscard]] Bytes bytes() const { return {payload, payload_size}; }
};

// The fields of the base transport header that only wire.cpp looks at.
struct Framing {
  std::uint8_t opcode = 0;
  bool is_migrated = true;   // There is no alternate path.
  std::uint8_t padding = 0;  // Bytes, which make the payload a multiple of four.
  std::uint8_t version = 0;
  std::uint16_t partition = 0xffff;
  std::uint8_t congestion = 0;  // FECN and BECN, which switches may change.
};

// BTH
void for_each_field(auto& packet, Framing& framing, auto& field) {
  field(packet.service, 3), field(framing.opcode, 5);
  field(packet.is_solicited, 1), field(framing.is_migrated, 1), field(framing.padding, 2);
  field(framing.version, 4);
  field(framing.partition, 16);
  field(framing.congestion, 8), field(packet.destination, 24);
  field(packet.asks_for_ack, 1), field.reserved(7), field(packet.psn, 24);
}

// The extended headers, which the opcode calls for.
void for_each_extended_field(auto& packet, auto& field) {
  using enum Operation;
  const Operation operation = packet.operation;
  if (packet.service == Service::kUd) {  // DETH
    field(packet.qkey, 32), field.reserved(8), field(packet.source, 24);
  }
  if (packet.service == Service::kXrc && packet.is_request()) {  // XRCETH
    field.reserved(8), field(packet.shared_queue, 24);
  }
  if (operation == kRead || (operation == kWrite && packet.is_first())) {  // RETH
    field(packet.address, 64), field(packet.rkey, 32), field(packet.length, 32);
  }
  if (packet.is_atomic()) {  // AtomicETH
    field(packet.address, 64), field(packet.rkey, 32);
    field(packet.swap_or_add, 64), field(packet.compare, 64);
  }
  if (operation == kCongestionNotice) {
    field.reserved(128);
  } else if (!packet.is_request() && packet.position != Position::kMiddle) {  // AETH
    field(packet.syndrome, 3), field(packet.detail, 5), field(packet.msn, 24);
  }
  if (operation == kAtomicAcknowledge) field(packet.original, 64);  // AtomicAckETH
  if (packet.extra != Extra::kNone) field(packet.immediate, 32);    // ImmDt or IETH
}

// Where `encode` has put a packet. Its payload and its ICRC are still to be filled in.
struct Encoded {
  std::span<std::byte> whole;
  std::span<std::byte> payload;
};
// `space` has room for `kMaxOverhead` and the padded payload, and for 48 bytes at least.
Encoded encode(const Packet& packet, std::span<std::byte> space);
// `bytes` ends with the ICRC, which is not checked here. The payload stays where it is.
Drop decode(Bytes bytes, Packet& packet);

// A PSN has 24 bits and wraps. The state machines count in 64, and take a PSN from the wire to mean
// the count that is nearest to the one that they expect.
inline constexpr std::uint64_t kPsnSpace = 1 << 24;
constexpr std::uint64_t unwrap(std::uint32_t psn, std::uint64_t expected) {
  return expected - kPsnSpace / 2 + (psn - expected + kPsnSpace / 2) % kPsnSpace;
}
constexpr std::uint32_t wrap(std::uint64_t count) { return count % kPsnSpace; }

// Even an empty message takes one.
constexpr std::uint32_t packets_for(std::uint64_t length, std::uint32_t mtu) {
  return length == 0 ? 1 : static_cast<std::uint32_t>((length + mtu - 1) / mtu);
}
constexpr Position position_of(std::uint64_t index, std::uint64_t count) {
  return static_cast<Position>((index == 0 ? 1 : 0) | (index + 1 == count ? 2 : 0));
}

// ---- The connection manager's messages ----

// Each is a management datagram (MAD): a UD SEND of 256 bytes between the two queue pairs 1.
inline constexpr std::uint32_t kManagementQueuePair = 1;
inline constexpr std::uint32_t kManagementQkey = 0x8001'0000;
inline constexpr std::size_t kMadSize = 256;

enum class Attribute : std::uint16_t {
  kRequest = 0x10,            // REQ
  kReceipt = 0x11,            // MRA: the message has come, but its answer will take time.
  kReject = 0x12,             // REJ
  kReply = 0x13,              // REP
  kReadyToUse = 0x14,         // RTU
  kDisconnectRequest = 0x15,  // DREQ
  kDisconnectReply = 0x16,    // DREP
  kLookupRequest = 0x17,      // SIDR_REQ: which UD queue pair serves this port?
  kLookupReply = 0x18,        // SIDR_REP
};

// The message that an MRA or a REJ is about.
enum class Subject : std::uint8_t { kRequest, kReply, kOther };
enum class TransportType : std::uint8_t { kRc, kUc, kRd, kExtended };
inline constexpr std::uint8_t kExtendedXrc = 1;
enum class LookupStatus : std::uint8_t { kFound, kUnsupported, kRejected, kNoQueuePair };

// "Local" is the sender's, and "remote" the receiver's. A time-out is 4.096 µs times two to its
// power.
struct Mad {
  Attribute attribute{};
  std::uint64_t transaction = 0;  // An answer repeats it.
  std::uint32_t local_id = 0;     // Each end names the connection by a number of its own.
  std::uint32_t remote_id = 0;

  std::uint16_t port_space = 0;  // These two make the service id.
  std::uint16_t port = 0;
  std::uint64_t guid = 0;  // Of the sender's device.
  std::uint32_t qkey = 0;
  std::uint32_t queue_pair = 0;    // The sender's, except in a DREQ.
  std::uint32_t starting_psn = 0;  // The first that the sender expects to receive.
  TransportType transport{};
  std::uint8_t extended_transport = 0;
  std::uint8_t responder_resources = 0;
  std::uint8_t initiator_depth = 0;
  std::uint8_t flow_control = 0;
  std::uint8_t retry_count = 0;
  std::uint8_t rnr_retry_count = 0;
  std::uint8_t has_shared_queue = 0;
  std::uint8_t path_mtu = 0;
  std::uint8_t traffic_class = 0;
  std::uint8_t ack_timeout = 0;
  std::uint8_t answer_timeout = 0;  // For these messages.
  Gid local_gid{};
  Gid remote_gid{};

  Subject subject{};
  std::uint16_t reason = 0;  // As in cm/provider.hpp.
  std::uint8_t info_size = 0;
  std::uint64_t info = 0;  // The start of a rejection's additional information.
  LookupStatus status{};

  // librdmacm's header, which leads a request's private data. An IPv4 address has zeros before it.
  std::uint8_t ip_version = 0;
  std::uint16_t source_port = 0;
  Gid source_ip{};
  Gid destination_ip{};

  std::array<std::byte, 224> private_data{};  // As much as the other fields leave room for.

  [[nodiscard]] bool opens_exchange() const {
    return attribute == Attribute::kRequest || attribute == Attribute::kLookupRequest;
  }
};

void for_each_field_of_request(auto& mad, auto& field) {
  constexpr unsigned kNoLid = 0xffff;
  constexpr unsigned kMostRepeats = 15;
  constexpr unsigned kHopLimit = 64;
  constexpr unsigned k100Gigabit = 16;
  field(mad.local_id, 32), field.reserved(32);
  field.reserved(32), field(mad.port_space, 16), field(mad.port, 16);
  field(mad.guid, 64), field.reserved(32), field(mad.qkey, 32);
  field(mad.queue_pair, 24), field(mad.responder_resources, 8);
  field.reserved(24), field(mad.initiator_depth, 8);
  field.reserved(24), field(mad.answer_timeout, 5), field(mad.transport, 2);
  field(mad.flow_control, 1);
  field(mad.starting_psn, 24), field(mad.answer_timeout, 5), field(mad.retry_count, 3);
  field.usually(Framing().partition, 16);
  field(mad.path_mtu, 4), field.reserved(1), field(mad.rnr_retry_count, 3);
  field.usually(kMostRepeats, 4), field(mad.has_shared_queue, 1), field(mad.extended_transport, 3);
  // The primary path.
  field.usually(kNoLid, 16), field.usually(kNoLid, 16);
  field.bytes(mad.local_gid), field.bytes(mad.remote_gid);
  field.reserved(26), field.usually(k100Gigabit, 6);
  field(mad.traffic_class, 8), field.usually(kHopLimit, 8), field.reserved(8);
  field(mad.ack_timeout, 5), field.reserved(3);
  field.reserved(352);  // The alternate path.
}

void for_each_field_of_reply(auto& mad, auto& field) {
  constexpr unsigned kAckDelay = 15;
  constexpr unsigned kNoFailover = 1;
  field(mad.local_id, 32), field(mad.remote_id, 32), field(mad.qkey, 32);
  field(mad.queue_pair, 24), field.reserved(40);
  field(mad.starting_psn, 24), field.reserved(8);
  field(mad.responder_resources, 8), field(mad.initiator_depth, 8);
  field.usually(kAckDelay, 5), field.usually(kNoFailover, 2), field(mad.flow_control, 1);
  field(mad.rnr_retry_count, 3), field(mad.has_shared_queue, 1), field.reserved(4);
  field(mad.guid, 64);
}

void for_each_field_of_mad(auto& mad, auto& field) {
  // Base version 1, the connection manager's class and its version 2, and the method Send.
  field.always(0x01'07'02'03, 32), field.reserved(32);
  field(mad.transaction, 64), field(mad.attribute, 16), field.reserved(48);

  switch (mad.attribute) {
    case Attribute::kRequest:
      for_each_field_of_request(mad, field);
      break;
    case Attribute::kReply:
      for_each_field_of_reply(mad, field);
      break;
    case Attribute::kReceipt:
      field(mad.local_id, 32), field(mad.remote_id, 32);
      field(mad.subject, 2), field.reserved(6), field(mad.answer_timeout, 5), field.reserved(3);
      break;
    case Attribute::kReject:
      field(mad.local_id, 32), field(mad.remote_id, 32);
      field(mad.subject, 2), field.reserved(6), field(mad.info_size, 7), field.reserved(1);
      field(mad.reason, 16), field(mad.info, 64), field.reserved(512);
      break;
    case Attribute::kReadyToUse:
    case Attribute::kDisconnectReply:
      field(mad.local_id, 32), field(mad.remote_id, 32);
      break;
    case Attribute::kDisconnectRequest:
      field(mad.local_id, 32), field(mad.remote_id, 32);
      field(mad.queue_pair, 24), field.reserved(8);
      break;
    case Attribute::kLookupRequest:
      field(mad.local_id, 32), field.usually(Framing().partition, 16), field.reserved(16);
      field.reserved(32), field(mad.port_space, 16), field(mad.port, 16);
      break;
    case Attribute::kLookupReply:
      field(mad.remote_id, 32), field(mad.status, 8), field.reserved(24);
      field(mad.queue_pair, 24), field.reserved(8);
      field.reserved(32), field(mad.port_space, 16), field(mad.port, 16);
      field(mad.qkey, 32), field.reserved(576);
      break;
  }
  if (mad.opens_exchange()) {
    field.always(0, 8), field(mad.ip_version, 4), field.reserved(4), field(mad.source_port, 16);
    field.bytes(mad.source_ip), field.bytes(mad.destination_ip);
  }
  field.bytes(std::span(mad.private_data).first(field.bytes_left()));
}

// A packet for queue pair 1, without its PSN and payload.
Packet management_packet();
void encode(const Mad& mad, std::span<std::byte> payload);
Drop decode(const Packet& packet, Mad& mad);

// Where the fields lie by which a packet is steered to a process, in bytes from its start.
inline constexpr std::uint32_t kDestinationOffset = 5;
inline constexpr std::uint32_t kAttributeOffset = kBaseHeaderSize + 8 + 16;
inline constexpr std::uint32_t kLookupIdOffset = kAttributeOffset + 8;
inline constexpr std::uint32_t kRemoteIdOffset = kLookupIdOffset + 4;

}  // namespace verbena::device::roce
