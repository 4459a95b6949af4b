// The messages of a tunnel's or a pipe's stream, alone and as a real far end takes them.

#include "fuzz/target.hpp"
#include "tunnel/scripted_peer.hpp"

namespace verbena::fuzz::stream_messages {
namespace {

using namespace tunnel;

bool parse(View input) {
  const Expected<Message> message = decode(input);
  require(!message || std::ranges::equal(encode(*message), input),
          "a message encodes to the same bytes");
  return message.has_value();
}

std::vector<Bytes> messages() {
  return {encode(Hello{.name = "file"}), encode(Welcome()), encode(Ack{1}), test::chunk(1, "text"),
          encode(Chunks{{Chunk{1, Chunk::Remote{.size = 1}}}})};
}

// Each byte of the stream is a letter that its position decides.
std::string text_at(std::uint64_t position, std::size_t size) {
  std::string text;
  while (text.size() < size) text += static_cast<char>('a' + (position + text.size()) % 26);
  return text;
}

bool converse(View input) {
  Choices choices(input);
  test::ScriptedPeer peer;
  std::uint64_t next = 0;
  bool has_only_letters = true;
  while (choices.any_left()) {
    const std::uint64_t position = choices.near(next);
    const std::size_t size = choices.number();
    const Bytes honest = choices.number() < 0xf0 ? test::chunk(position, text_at(position, size))
                         : choices.flag()        ? encode(Ack{choices.below(3)})
                                                 : messages().back();
    const Bytes message = choices.spoiled(honest);
    has_only_letters = has_only_letters && message == honest;
    if (!message.empty()) peer.say(message);
    next = position + size;
  }
  peer.say(test::chunk(next, ""));
  peer.await_ack(next + 1, std::chrono::seconds(2));
  const bool is_complete = peer.finish().status == Status::kCompleted;
  const std::string written = peer.written();
  require(!has_only_letters || written == text_at(0, written.size()),
          "each byte is written once, and in its place");
  return is_complete;
}

std::vector<Bytes> scripts() { return {bytes_from({0, 9, 0, 0, 0, 200})}; }

const bool is_added =
    add_target("stream_messages", {parse, messages}) && add_target("stream", {converse, scripts});

}  // namespace
}  // namespace verbena::fuzz::stream_messages
