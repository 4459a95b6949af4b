// The forms in which pages and the state travel: compressed, pushed, or by offers.

#include <random>

#include "migration/trip.hpp"

namespace verbena::test {
namespace {

constexpr std::uint64_t kSlowLink = 30 * kMiB;
// This much fills the first three offers on such a link. Only those are sure to be compressed:
// later ones leave as they are whenever the encoders get too little CPU time to keep up.
constexpr std::size_t kFirstOffers = 768 << 10;
constexpr std::size_t kLeastSaved = kFirstOffers / 2;  // More than two of them save.

// Text, with a little noise and a few pages of zeros in it.
void fill_first_offers(std::span<std::byte> bytes) {
  std::minstd_rand random;
  std::ranges::generate(bytes.first(kFirstOffers),
                        [&] { return static_cast<std::byte>('a' + random() % 4); });
  std::ranges::generate(bytes.subspan(100'000, 70'000),
                        [&] { return static_cast<std::byte>(random() >> 8); });
  std::ranges::fill(bytes.subspan(400'000, 20'000), std::byte{});
}

// Stretches of text, noise and zeros, of many lengths.
void fill_mixed(std::span<std::byte> bytes, unsigned seed) {
  std::minstd_rand random(seed);
  for (std::size_t at = 0; at < bytes.size();) {
    const unsigned kind = random() % 4;
    const std::size_t end = std::min(bytes.size(), at + 1 + random() % (200 << 10));
    for (; at < end; ++at) {
      bytes[at] = static_cast<std::byte>(kind == 0   ? 0
                                         : kind == 1 ? random() >> 8
                                                     : 'a' + random() % 4);
    }
  }
}

class Encodings : public testing::TestWithParam<Mode> {
 protected:
  void SetUp() override {
    if (GetParam() == Mode::kPostcopy && !kernel::has_userfaultfd()) {
      GTEST_SKIP() << "the kernel forbids userfaultfd";
    }
  }

  void make_link_slow() { trip.send_options.max_bandwidth = kSlowLink; }

  void carry_state(std::size_t size) {
    state.resize(size);
    fill_mixed(state, static_cast<unsigned>(size));
    trip.source.save_state = [this] { return state; };
    trip.destination.load_state = [this](std::span<const std::byte> bytes) {
      return loaded.assign(bytes.begin(), bytes.end()), Result<>();
    };
  }

  Trip trip{GetParam()};
  std::vector<std::byte> state;
  std::vector<std::byte> loaded;
};

TEST_P(Encodings, EitherEndCanAskForCompression) {
  for (const bool source_asks : {true, false}) {
    Trip one(GetParam());
    std::ranges::fill(one.from.bytes(), std::byte{});
    fill_first_offers(one.from.bytes());
    (source_asks ? one.send_options : one.receive_options).compress = true;
    one.send_options.max_bandwidth = kSlowLink;
    ASSERT_TRUE(one.succeeds());
    EXPECT_TRUE(same(one.to.bytes(), one.from.bytes()));
    for (const Report& report : {one.sent, one.received}) {
      EXPECT_GT(report.bytes.saved, kLeastSaved);
      EXPECT_LT(report.bytes.total(), kFirstOffers - kLeastSaved);
    }
  }
}

// When offers land together, postcopy can be over before the last has been acknowledged.
TEST_P(Encodings, TheSavingOfTheLastOfferIsCounted) {
  for (int round = 0; round < 20; ++round) {
    Trip one(GetParam());
    const std::span<std::byte> text = one.from.bytes().first(kFirstOffers);
    std::ranges::fill(text, std::byte{'a'});
    one.source.regions = {{"ram", text}};
    one.places = {{.memory = one.to.bytes().first(text.size())}};
    one.send_options.compress = true;
    one.send_options.max_bandwidth = kSlowLink;
    ASSERT_TRUE(one.succeeds());
    ASSERT_GT(one.sent.bytes.saved, text.size() * 9 / 10);
    ASSERT_EQ(one.received.bytes.saved, one.sent.bytes.saved);
  }
}

TEST_P(Encodings, MixedMemoryArrivesWholeWhenCompressed) {
  fill_mixed(trip.from.bytes(), 1);
  fill_first_offers(trip.from.bytes());
  trip.send_options.compress = true;
  make_link_slow();
  ASSERT_TRUE(trip.succeeds());
  EXPECT_TRUE(same(trip.to.bytes(), trip.from.bytes()));
  EXPECT_GT(trip.sent.bytes.saved, kLeastSaved);
  EXPECT_EQ(trip.received.bytes.saved, trip.sent.bytes.saved);
}

TEST_P(Encodings, NothingIsCompressedUnasked) {
  fill_mixed(trip.from.bytes(), 1);
  make_link_slow();
  ASSERT_TRUE(trip.succeeds());
  EXPECT_EQ(trip.sent.bytes.saved, 0);
}

TEST_P(Encodings, NoiseTravelsAsItIs) {
  std::ranges::generate(trip.from.bytes(), [random = std::mt19937()]() mutable {
    return static_cast<std::byte>(random());
  });
  trip.send_options.compress = true;
  make_link_slow();
  ASSERT_TRUE(trip.succeeds());
  EXPECT_TRUE(same(trip.to.bytes(), trip.from.bytes()));
  EXPECT_EQ(trip.sent.bytes.saved, 0);
}

TEST_P(Encodings, ALongStateArrivesWhole) {
  carry_state(9 * kMiB + 1);
  ASSERT_TRUE(trip.succeeds());
  EXPECT_TRUE(same(loaded, state));
  for (const Report& report : {trip.sent, trip.received}) {
    EXPECT_EQ(report.bytes.payload, 4 * kMiB);
    EXPECT_GT(report.bytes.control, state.size());
    EXPECT_LT(report.bytes.control, state.size() + kMiB);
  }
}

TEST_P(Encodings, SoDoesACompressedOne) {
  carry_state(3 * kMiB - 1);
  trip.send_options.compress = true;
  std::ranges::fill(trip.from.bytes(), std::byte{});
  make_link_slow();
  ASSERT_TRUE(trip.succeeds());
  EXPECT_TRUE(same(loaded, state));
  EXPECT_GT(trip.sent.bytes.saved, state.size() / 4);
  EXPECT_EQ(trip.received.bytes.saved, trip.sent.bytes.saved);
}

TEST_P(Encodings, AStateThatIsTooLongIsRefusedBeforeItMoves) {
  carry_state(kMiB + 1);
  trip.destination.max_state_size = kMiB;
  trip.run();
  EXPECT_TRUE(ended(trip.sent, Status::kFailed, ErrorCode::kRefused, "longer than"));
  EXPECT_TRUE(trip.source_carries_on());
}

// Beyond one host, the first of these pages are pushed, and the others are read.
TEST_P(Encodings, WhatChangesInThePauseArrivesWhateverItsSize) {
  for (const std::size_t changed : {kPage, 600 * std::size_t{1024}, 4 * kMiB}) {
    Trip one(GetParam());
    bool is_paused = false;
    one.send_options.compress = changed != kPage;
    one.send_options.max_bandwidth = 100 * kMiB;
    one.source.tracking = Tracking::kBitmap;
    one.source.pause = [&] {
      fill_mixed(one.from.bytes().first(changed), 3);
      return is_paused = true, Result<>();
    };
    one.source.collect_dirty = [&](std::size_t, std::span<std::uint64_t> bitmap) {
      for (std::size_t page = 0; is_paused && page * kPage < changed; ++page) {
        bitmap[page / 64] |= std::uint64_t{1} << page % 64;
      }
      return Result<>();
    };
    ASSERT_TRUE(one.succeeds());
    EXPECT_TRUE(same(one.to.bytes(), one.from.bytes())) << changed;
  }
}

INSTANTIATE_TEST_SUITE_P(, Encodings, testing::Values(Mode::kPrecopy, Mode::kPostcopy));

}  // namespace
}  // namespace verbena::test
