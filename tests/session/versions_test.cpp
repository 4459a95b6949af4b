// Today's sessions beside those of releases to come.

#include <future>

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <rapidcheck.h>

#include "session/incoming_session.hpp"
#include "session/outgoing_session.hpp"

namespace verbena::session {
namespace {

using testing::HasSubstr;

Bytes bytes_of(const std::vector<std::uint8_t>& numbers) {
  const auto bytes = std::as_bytes(std::span(numbers));
  return {bytes.begin(), bytes.end()};
}

TEST(PrivateData, HasTheFormOfTheFirstReleaseAndMayBePadded) {
  Bytes released =
      bytes_of({'V', 'R', 'B', 'N', 0, 1, 5, 7, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0});
  EXPECT_EQ(decode_reply(released).value().answer, Answer::kCommitted);
  EXPECT_EQ(decode_reply(released).value().support.newest, 1);
  released.resize(released.size() + 4);
  EXPECT_EQ(encode(Reply{Answer::kCommitted, {std::byte{7}}}), released);

  Bytes greeting = encode(Greeting{Greeting::Purpose::kQuestion, {1, 2}, 3});
  EXPECT_LE(greeting.size(), 56) << "a request's private data holds no more";
  EXPECT_EQ(Bytes(greeting.begin(), greeting.begin() + 7), bytes_of({'V', 'R', 'B', 'N', 0, 1, 4}));
  greeting.resize(56);
  EXPECT_EQ(decode_greeting(greeting).value().session, (SessionId{1, 2}));
  EXPECT_FALSE(decode_greeting(Bytes(56)));
}

TEST(Versions, BothEndsFindTheNewestThatBothSpeak) {
  EXPECT_TRUE(rc::check([] {
    const auto any_support = [] {
      const auto oldest = *rc::gen::inRange<std::uint16_t>(1, 6);
      return Support{oldest, *rc::gen::inRange<std::uint16_t>(oldest, 257),
                     *rc::gen::inRange(0U, 1U << 24)};
    };
    const Support one = any_support();
    const Support other = any_support();
    std::optional<Terms> best;
    for (std::uint16_t version = one.oldest; version <= one.newest; ++version) {
      if (version < other.oldest || version > other.newest) continue;
      best = {version, one.capabilities & other.capabilities};
    }
    RC_ASSERT(agree(one, Support::from(other.oldest, other.word())) == best);
    RC_ASSERT(agree(other, Support::from(one.oldest, one.word())) == best);
  }));
}

struct Meeting {
  Expected<Terms> at_sender;
  std::optional<Terms> at_receiver;  // If the sender's first message arrived.
  std::string log;
};

Meeting meet(Support sender, Support receiver, const std::optional<Key>& key) {
  Meeting meeting;
  std::stop_source refused;
  Options options;
  options.device = Device::kSoft;
  options.key = key;
  options.on_log = [&](const std::string& line) {
    meeting.log += line;
    refused.request_stop();
  };
  Acceptor acceptor(options, receiver);
  EXPECT_TRUE(acceptor.open("127.0.0.1:0"));
  const auto until_refused = rdma::Waiter::create(refused.get_token()).value();
  auto accepting = std::async(std::launch::async, [&] {
    const auto met = acceptor.await_sender(
        *until_refused, [](auto) { return true; }, [](auto&) { return false; });
    if (met) meeting.at_receiver = std::get<PendingConnection>(*met).terms;
  });

  const auto waiter = rdma::Waiter::create({}).value();
  OutgoingSession outgoing(*waiter, options, {}, sender);
  meeting.at_sender =
      outgoing.open(acceptor.address().text()).map([&] { return outgoing.terms(); });
  if (meeting.at_sender) outgoing.connections().send(bytes_of({1}));
  accepting.get();
  return meeting;
}

TEST(Versions, ANewerEndFallsBackToWhatTheOtherHas) {
  const Support newer{1, 3, 0b1110};
  const std::vector<std::tuple<Support, Support, Terms>> cases{{newer, {1, 1, 0b11}, {1, 0b10}},
                                                               {{1, 1, 0}, newer, {1, 0}},
                                                               {newer, {2, 4, 0b101}, {3, 0b100}}};
  for (const auto& key : {std::optional<Key>(), std::optional(Key::generate().value())}) {
    for (const auto& [sender, receiver, terms] : cases) {
      const Meeting meeting = meet(sender, receiver, key);
      EXPECT_EQ(meeting.at_sender.value(), terms);
      EXPECT_EQ(meeting.at_receiver, terms);
    }
  }
}

TEST(Versions, WithNoneInCommonBothEndsNameBothRangesAndWhereToUpgrade) {
  const Meeting old_receiver = meet({2, 3}, {1, 1}, Key::generate().value());
  EXPECT_EQ(old_receiver.at_sender.error().code, ErrorCode::kRefused);
  EXPECT_THAT(
      old_receiver.at_sender.error().message,
      HasSubstr("version 1 of the protocol, and this end versions 2 to 3; upgrade Verbena there"));
  EXPECT_THAT(
      old_receiver.log,
      HasSubstr("versions 2 to 3 of the protocol, and this end version 1; upgrade Verbena here"));
  EXPECT_THAT(meet({1, 1}, {2, 3}, {}).at_sender.error().message,
              HasSubstr("upgrade Verbena here"));
}

// A forged reply would have this effect. Here the sender's own idea of itself leaves the bit out.
TEST(Versions, WithAKeyEndsThatDisagreeOnTheTermsCannotTalk) {
  const Meeting meeting = meet(kSupport, {1, 1, kReservedCapability}, Key::generate().value());
  EXPECT_FALSE(meeting.at_receiver);
  EXPECT_THAT(meeting.log, HasSubstr("altered"));
}

}  // namespace
}  // namespace verbena::session
