#pragma once

// The protocol of a stream: bytes in both directions, on a session of their own. docs/protocol.md
// describes it. The near end makes the session, and the far end accepts it.
//
//   near end                       far end
//     Hello               ->
//                         <-       Welcome
//     Ack                 ->       (opens its socket or file)
//                         <-       Ack
//     Chunks...          <->       READs of the long ones; Ack...
//     an empty chunk     <->       Ack
//     Close               ->
//                         <-       Close
//
// After a break the near end connects again, and the exchange goes on from the first Ack. Until the
// Welcome, it begins a new session instead. The far end has opened nothing by then, so no
// connection is ever made twice. Either end may say Abort at any time.

#include <optional>
#include <string>
#include <variant>

#include "session/messages.hpp"

namespace verbena::tunnel {

using session::Bytes;
using session::violation;

constexpr std::size_t kMaxName = 255;
constexpr std::size_t kMaxInline = 16000;  // A postcopy page needs no READ, and so no round trip.
constexpr std::size_t kMaxChunk = 256 << 10;
constexpr std::size_t kMaxChunksInFlight = 256;
constexpr std::size_t kMaxChunksInMessage = 64;

struct Hello {
  enum class Kind : std::uint8_t { kTunnel = 1, kPipe, kEnd };
  Kind kind = Kind::kTunnel;
  std::string name;  // These two are for a pipe that is stored as a file.
  std::uint16_t permissions = 0;
  bool compress = false;  // If either end asks for it, both compress what they send.
  VERBENA_FIELDS(kind, name, permissions, compress)
};

struct Welcome {
  bool compress = false;
  VERBENA_FIELDS(compress)
};

// Positions count a direction's bytes from 0. Its end counts as one more, as TCP's FIN does.
struct Chunk {
  // Where the bytes can be read until they are acknowledged.
  struct Remote {
    std::uint32_t size = 0;
    std::uint32_t saved = 0;  // Unless it is zero, they are compressed, and so much shorter.
    std::uint64_t address = 0;
    std::uint32_t rkey = 0;
    crypto::Tag tag{};  // If they are encrypted.
    VERBENA_FIELDS(size, saved, address, rkey, tag)

    [[nodiscard]] std::uint32_t encoded_size() const { return size - saved; }
  };

  std::uint64_t position = 0;
  std::optional<Remote> remote;
  Bytes bytes;  // Or else they are here.
  VERBENA_FIELDS(position, remote, bytes)

  [[nodiscard]] std::size_t size() const { return remote ? remote->size : bytes.size(); }
  [[nodiscard]] std::uint64_t end() const { return position + std::max<std::size_t>(size(), 1); }
};

struct Chunks {
  std::vector<Chunk> chunks;
  VERBENA_FIELDS(chunks)
};

// All before this position has been written to the socket or file.
struct Ack {
  std::uint64_t position = 0;
  VERBENA_FIELDS(position)
};

using Message = std::variant<Hello, Welcome, Chunks, Ack>;

Bytes encode(const Message& message);
// Checks the form and the limits above; not whether the message fits the stream.
Expected<Message> decode(std::span<const std::byte> bytes);

// Lets in only streams of one kind.
struct Introduction {
  Hello hello;  // Its kind is the one to let in.

  Expected<bool> operator()(std::span<const std::byte> bytes);
};

}  // namespace verbena::tunnel
