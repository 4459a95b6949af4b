// What a stream's far end makes of messages that no Verbena sends.

#include <gmock/gmock.h>

#include "tunnel/scripted_peer.hpp"

namespace verbena::tunnel::test {
namespace {

TEST(ScriptedStream, IsCompleteIfItIsHonest) {
  ScriptedPeer peer;
  for (const Bytes& message : {chunk(0, "ab"), chunk(2, "c"), chunk(3, "")}) peer.say(message);
  peer.await_ack(4);
  EXPECT_EQ(peer.finish().status, Status::kCompleted);
  EXPECT_EQ(peer.written(), "abc");
}

TEST(ScriptedStream, WritesNoByteTwiceWhenAChunkComesAgainInPart) {
  ScriptedPeer peer;
  peer.say(chunk(0, "ab"));
  peer.await_ack(2);
  for (const Bytes& message : {chunk(0, "abcd"), chunk(4, "")}) peer.say(message);
  peer.await_ack(5);
  EXPECT_EQ(peer.finish().status, Status::kCompleted);
  EXPECT_EQ(peer.written(), "abcd");
}

TEST(ScriptedStream, FailsOnAnyMessageThatDoesNotFit) {
  const Chunk::Remote remote{.size = kMaxChunk + 1};
  const std::vector<std::pair<Bytes, std::string>> cases{
      {chunk(3, "gap"), "bytes out of turn"},
      {chunk(0, "ab"), "bytes out of turn"},
      {chunk(1, ""), "bytes out of turn"},
      {chunk(UINT64_MAX, "x"), "beyond the limits"},
      {chunk(2, std::string(kMaxInline + 1, 'x')), "beyond the limits"},
      {encode(Chunks{{Chunk{2, remote}}}), "beyond the limits"},
      {encode(Chunks{{Chunk{2, Chunk::Remote()}}}), "beyond the limits"},
      {encode(Ack{2}), "an acknowledgement that does not fit"},
      {encode(Hello()), "out of turn"},
      {Bytes{std::byte{1}}, "unknown type"},
      {session::encode(session::Close()), "Close before the end"}};
  for (const auto& [message, complaint] : cases) {
    ScriptedPeer peer;
    peer.say(chunk(0, "ab"));
    peer.await_ack(2);
    peer.say(message);
    const Report report = peer.finish();
    ASSERT_EQ(report.status, Status::kFailed) << complaint;
    EXPECT_THAT(report.error->message, testing::HasSubstr(complaint));
    EXPECT_EQ(peer.written(), "ab");
  }
}

}  // namespace
}  // namespace verbena::tunnel::test
