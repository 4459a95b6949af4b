#include "migration/protocol/messages.hpp"

#include <gtest/gtest.h>
#include <rapidcheck.h>

#include "base/text.hpp"
#include "rdma/message_channel.hpp"

namespace verbena::migration {
namespace {

using Bytes = std::vector<std::byte>;

Bytes bytes_of(const std::vector<std::uint8_t>& numbers) {
  const auto bytes = std::as_bytes(std::span(numbers));
  return {bytes.begin(), bytes.end()};
}

const Extent kExtent{Extent::Kind::kData, 1, {2, 3}, 4, 5};
const Extent kSealed{Extent::Kind::kData, 1, {2, 3}, 4, 5, Seal{6, 7, {std::byte{8}}}};
const std::vector<Message> kOneOfEach{Hello{4096, 2, true},
                                      Regions{{{"ram", 1 << 20, 7}, {"", 0, 0}}},
                                      Welcome{2, false},
                                      Round{true, 1, 2},
                                      Offer{9, {kExtent, kSealed}},
                                      Ack{{1, 2}},
                                      StatePart{bytes_of({1, 2, 3})},
                                      Finish{1, 3},
                                      Ready{1},
                                      Commit{1, 250},
                                      Confirm{1},
                                      Close{},
                                      Abort{Abort::Reason::kRefused, "no"},
                                      Stale{{{1, {2, 3}}}},
                                      Switch{},
                                      Switched{},
                                      RemoteKeys{{kExtent}},
                                      Request{{1, {2, 1}}},
                                      Hint{{1, {2, 1}}},
                                      Complete{{1, 2, 3}, 4, 5, {{6, 7}}},
                                      Label{"name"},
                                      Wishes{true, 4},
                                      StateSize{1}};

TEST(Messages, TheLayoutIsAsDocumented) {
  EXPECT_EQ(encode(Offer{9, {kExtent}}),
            bytes_of({5, 0, 0, 0, 0, 0, 0, 0, 9, 0, 1, 1, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0,
                      2, 0, 0, 0, 0, 0, 0, 0, 3, 0, 0, 0, 0, 0, 0, 0, 4, 0, 0, 0, 5, 0}));
}

TEST(Messages, EachSurvivesTheTripAndNoPrefixOrExtensionPasses) {
  ASSERT_EQ(kOneOfEach.size(), std::variant_size_v<Message>);
  for (const Message& message : kOneOfEach) {
    Bytes bytes = encode(message);
    EXPECT_EQ(encode(decode(bytes).value()), bytes);
    for (std::size_t size = 0; size < bytes.size(); ++size) {
      EXPECT_FALSE(decode(std::span(bytes).first(size)));
    }
    bytes.emplace_back();
    EXPECT_FALSE(decode(bytes));
  }
}

TEST(Messages, AnOfferHasAnAnnexOnlyIfThatSaysSomething) {
  Offer offer{9, {kSealed, kExtent}};
  const Bytes plain = encode(offer);
  const auto with = [&](const Bytes& annex) {
    Bytes bytes = plain;
    bytes.insert(bytes.end(), annex.begin(), annex.end());
    return bytes;
  };
  offer.extents[1].compressed_size = 7;
  offer.way = Offer::Way::kEnclosed;
  offer.enclosed = bytes_of({42});
  EXPECT_EQ(encode(offer), with(bytes_of({3, 0, 2, 0, 0, 0, 0, 0, 0, 0, 7, 0, 1, 42})));
  EXPECT_EQ(encode(decode(encode(offer)).value()), encode(offer));
  EXPECT_FALSE(decode(with(bytes_of({1, 0, 2, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0}))));
  EXPECT_FALSE(decode(with(bytes_of({2, 0, 1, 0, 0, 0, 0, 0, 0}))));
  EXPECT_FALSE(decode(with(bytes_of({2, 0, 2, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 42}))));
}

TEST(Messages, DamageIsRefusedOrIsExactlyAnotherMessage) {
  EXPECT_TRUE(rc::check([](const std::vector<std::pair<std::uint8_t, std::uint8_t>>& damage) {
    for (const Message& message : kOneOfEach) {
      for (const auto& [place, value] : damage) {
        Bytes bytes = encode(message);
        bytes[place % bytes.size()] = std::byte{value};
        if (const Expected<Message> decoded = decode(bytes)) RC_ASSERT(encode(*decoded) == bytes);
      }
    }
  }));
}

TEST(Messages, TheLargestFitAFrameAndLargerOnesAreRefused) {
  for (const std::size_t over : {0, 1}) {
    const RegionEntry longest{std::string(kMaxNameSize, 'x')};
    const std::vector<Message> messages{
        Hello{kMaxPageSize << over},
        Hello{4096, static_cast<std::uint32_t>(kMaxRegions + over)},
        Regions{std::vector(kMaxRegionsPerMessage + over, longest)},
        Regions{{{std::string(kMaxNameSize + over, 'x')}}},
        Regions{{{"ram", kMaxTotalSize + over}}},
        Welcome{static_cast<std::uint8_t>(kMaxLanes + over)},
        Offer{0, std::vector(kMaxExtents + over, kExtent)},
        Offer{0, {{.pages = {UINT64_MAX - 1, 1 + over}}}},
        Ack{std::vector<std::uint64_t>(kMaxOffersInFlight + over)},
        Stale{std::vector(kMaxRanges + over, PageRange{0, {0, 1}})},
        RemoteKeys{std::vector(kMaxExtents + over, kExtent)},
        Request{{0, {0, 1 - over}}},
        Complete{.faults = std::vector<Complete::Bucket>(kMaxBuckets + over)},
        StatePart{Bytes(kMaxStatePart + over)},
        Abort{.text = std::string(kMaxErrorText + over, 'x')}};
    for (const Message& message : messages) {
      EXPECT_LE(encode(message).size(), rdma::MessageChannel::kMaxMessage);
      EXPECT_EQ(decode(encode(message)).has_value(), over == 0) << message.index();
    }
  }
}

TEST(Text, APeersTextBecomesOneLineOfUtf8) {
  EXPECT_EQ(printable("größe \xf0\x9f\x8c\xbf"), "größe \xf0\x9f\x8c\xbf");
  EXPECT_EQ(printable("\x1b[2J\n\xc2\x9b\xc0\x80\xed\xa0\x80\xe2\x82"),
            R"(\x1b[2J\x0a\xc2\x9b\xc0\x80\xed\xa0\x80\xe2\x82)");
  EXPECT_TRUE(rc::check([](const std::string& text) {
    const std::string line = printable(text);
    RC_ASSERT(printable(line) == line);
    RC_ASSERT(std::ranges::none_of(line, [](unsigned char c) { return c < ' '; }));
  }));
}

}  // namespace
}  // namespace verbena::migration
