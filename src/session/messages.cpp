#include "session/messages.hpp"

#include <fmt/format.h>

namespace verbena::session {
namespace {

constexpr std::uint32_t kMagic = 0x5652424e;  // "VRBN"

Bytes encode_all(const auto&... values) {
  Serializer out;
  (out.put(values), ...);
  return std::move(out).take();
}

template <class Tag>
bool decode_all(Deserializer& in, Tag wanted, auto&... values) {
  Tag tag = 0;
  return in.get(tag) && tag == wanted && (in.get(values) && ...);
}

std::string versions_text(const Support& support) {
  if (support.oldest == support.newest) return fmt::format("version {}", support.oldest);
  return fmt::format("versions {} to {}", support.oldest, support.newest);
}

}  // namespace

Bytes encode(const Greeting& greeting) { return encode_all(kMagic, greeting); }
Bytes encode(const Close& /*close*/) { return encode_all(Close::kType); }
Bytes encode(const Abort& abort) { return encode_all(Abort::kType, abort); }

Bytes encode(const Reply& reply) {
  return encode_all(kMagic, reply.support.oldest, reply.answer, reply.proof, reply.support.word());
}

std::optional<Greeting> decode_greeting(std::span<const std::byte> bytes) {
  Deserializer in(bytes);
  Greeting greeting;
  return decode_all(in, kMagic, greeting) ? std::optional(greeting) : std::nullopt;
}

std::optional<Reply> decode_reply(std::span<const std::byte> bytes) {
  Deserializer in(bytes);
  Reply reply;
  std::uint16_t oldest = 0;
  if (!decode_all(in, kMagic, oldest, reply.answer, reply.proof)) return std::nullopt;
  std::uint32_t word = 0;
  reply.support = Support::from(oldest, in.get(word) ? word : 0);  // The first release has none.
  return reply;
}

std::optional<Abort> decode_abort(std::span<const std::byte> bytes) {
  Deserializer in(bytes);
  Abort abort;
  const bool is_sound = decode_all(in, Abort::kType, abort) && in.is_at_end();
  return is_sound && abort.text.size() <= kMaxErrorText ? std::optional(abort) : std::nullopt;
}

std::string version_mismatch(const Support& peer, const Support& own) {
  return fmt::format("it speaks {} of the protocol, and this end {}; upgrade Verbena {}",
                     versions_text(peer), versions_text(own),
                     peer.newest < own.oldest ? "there" : "here");
}

tl::unexpected<Failure> violation(std::string_view what) {
  return tl::unexpected(Failure(ErrorCode::kPeerFailed,
                                fmt::format("the peer broke the protocol: it sent {}", what),
                                Cause::kProtocolViolation));
}

}  // namespace verbena::session
