#include "tunnel/messages.hpp"

#include "base/try.hpp"

namespace verbena::tunnel {
namespace {

bool is_within_limits(const Hello& hello) { return hello.name.size() <= kMaxName; }

bool is_within_limits(const Chunk& chunk) {
  if (chunk.position > UINT64_MAX / 4) return false;
  if (!chunk.remote) return chunk.bytes.size() <= kMaxInline;
  return chunk.bytes.empty() && chunk.size() > chunk.remote->saved && chunk.size() <= kMaxChunk;
}

bool is_within_limits(const Chunks& message) {
  return !message.chunks.empty() && message.chunks.size() <= kMaxChunksInMessage &&
         std::ranges::all_of(message.chunks, [](const Chunk& it) { return is_within_limits(it); });
}

bool is_within_limits(const auto& /*message*/) { return true; }

}  // namespace

Bytes encode(const Message& message) {
  return session::encode_variant(message, session::kFirstStreamType);
}

Expected<Message> decode(std::span<const std::byte> bytes) {
  return session::decode_variant<Message>(bytes, session::kFirstStreamType,
                                          [](const auto& body) { return is_within_limits(body); });
}

Expected<bool> Introduction::operator()(std::span<const std::byte> bytes) {
  if (session::is_of_a_stream(bytes)) {
    const Message message = VERBENA_TRY(decode(bytes));
    const auto* first = std::get_if<Hello>(&message);
    if (first == nullptr) return violation("a message out of turn");
    if (first->kind == hello.kind) return hello = *first, true;
  }
  return fail(ErrorCode::kRefused,
              hello.kind == Hello::Kind::kTunnel
                  ? "the receiver is a `verbena tunnel`, which takes only another tunnel"
                  : "the receiver is a `verbena receive`, and a tunnel needs another tunnel");
}

}  // namespace verbena::tunnel
