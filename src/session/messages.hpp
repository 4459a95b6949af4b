#pragma once

// What a session itself sends: the private data of its connections, and the two messages that end
// it. Every release must be able to read these, so their form never changes.

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "base/serialize.hpp"
#include "crypto/derive.hpp"
#include "errors/failure.hpp"
#include "session/versions.hpp"

namespace verbena::session {

using Bytes = std::vector<std::byte>;

constexpr std::size_t kMaxErrorText = 1000;

// Random, and chosen by the sender. It ties further connections to the first.
using SessionId = std::array<std::uint64_t, 2>;

// The private data of a connection request.
struct Greeting {
  enum class Purpose : std::uint8_t { kControl = 1, kReturnPath, kLane, kQuestion, kResume, kEnd };
  Purpose purpose = Purpose::kControl;
  SessionId session{};
  // For kControl, the sender's Support::word. For kQuestion, what is asked about. Otherwise the
  // generation of the connections, which is 0 at first and grows with each kResume.
  std::uint32_t number = 0;
  bool has_key = false;
  bool encrypts_data = false;
  std::uint32_t serial = 0;  // Grows with each connection, so that none can be replayed.
  crypto::Tag proof{};       // Over all the other fields.
  std::uint16_t oldest_version = 1;
  VERBENA_FIELDS(oldest_version, purpose, session, number, has_key, encrypts_data, serial, proof)

  // Only for kControl.
  [[nodiscard]] Support support() const { return Support::from(oldest_version, number); }
};

using Purpose = Greeting::Purpose;

// A question is answered by rejecting it.
enum class Answer : std::uint8_t {
  kAccepted = 1,
  kOtherVersion,
  kBusy,
  kUnknownSession,
  // The protocol that runs on the session gives the next three.
  kCommitted,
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
  crypto::Tag proof{};  // Over the greeting and the answer. The handshake vouches for `support`.
  Support support;
};

// A message's first byte is its type. All but these two belong to the protocol on the session.
// Those of a migration count from 1, and those of a stream from here.
constexpr std::uint8_t kFirstStreamType = 64;

struct Close {
  static constexpr std::uint8_t kType = 12;
  VERBENA_FIELDS()
};

struct Abort {
  static constexpr std::uint8_t kType = 13;
  enum class Reason : std::uint8_t { kFailed = 1, kRefused, kCancelled, kEnd };
  Reason reason = Reason::kFailed;
  std::string text;
  VERBENA_FIELDS(reason, text)
};

Bytes encode(const Greeting& greeting);
Bytes encode(const Reply& reply);
Bytes encode(const Close& close);
Bytes encode(const Abort& abort);
// Private data may be padded. These give nothing if it is not Verbena's.
std::optional<Greeting> decode_greeting(std::span<const std::byte> bytes);
std::optional<Reply> decode_reply(std::span<const std::byte> bytes);
// Nothing if it is another message, or malformed.
std::optional<Abort> decode_abort(std::span<const std::byte> bytes);

// Why the two have no version in common, and the remedy.
std::string version_mismatch(const Support& peer, const Support& own);
// The failure for a peer that has sent `what`.
tl::unexpected<Failure> violation(std::string_view what);

// For a protocol whose messages are a variant, and whose types are their places in it.
template <class Message>
Bytes encode_variant(const Message& message, std::uint8_t first_type) {
  Serializer out;
  out.put(static_cast<std::uint8_t>(message.index() + first_type));
  std::visit([&](const auto& body) { out.put(body); }, message);
  return std::move(out).take();
}

template <class Message, std::size_t Index = 0>
Expected<Message> decode_variant(std::span<const std::byte> bytes, std::uint8_t first_type,
                                 const auto& is_within_limits) {
  if constexpr (Index == std::variant_size_v<Message>) {
    return violation("a message of an unknown type");
  } else {
    if (bytes.empty()) return violation("an empty message");
    if (std::to_integer<std::size_t>(bytes.front()) != Index + first_type) {
      return decode_variant<Message, Index + 1>(bytes, first_type, is_within_limits);
    }
    Deserializer in(bytes.subspan(1));
    std::variant_alternative_t<Index, Message> body;
    if (!in.get(body) || !in.is_at_end()) return violation("a malformed message");
    if (!is_within_limits(body)) return violation("a message beyond the limits");
    return Message(std::move(body));
  }
}

inline bool is_of_a_stream(std::span<const std::byte> message) {
  return !message.empty() && std::to_integer<int>(message.front()) >= kFirstStreamType;
}

}  // namespace verbena::session
