// Keys as text, and what is sealed with them.

#include <gtest/gtest.h>
#include <rapidcheck.h>

#include "crypto/cipher.hpp"
#include "crypto/tls.hpp"
#include "migration/transfer/page_codec.hpp"

namespace verbena::migration {
namespace {

TEST(KeyText, IsTheSameKeyHoweverItWasSaved) {
  const std::string text = Key::generate().value().text();
  std::string wide = "\xff\xfe";
  for (const char letter : text + "\r\n") wide += {letter, '\0'};
  const std::string line = text + "\r\n";
  const std::string spaced = " " + text;
  for (const std::string& saved :
       {text, text + "\n", line, "\xef\xbb\xbf" + line, spaced + " \n\n", wide}) {
    EXPECT_EQ(Key::parse(saved).value().text(), text);
  }
  EXPECT_NE(Key::generate().value().text(), text);
}

TEST(KeyText, AnythingElseIsRefusedWithoutBeingQuoted) {
  const std::string text = Key::generate().value().text();
  const std::string cut = text.substr(0, text.size() - 1);
  const std::string twice = text + "\n" + text;
  for (const std::string& wrong : {std::string(), std::string("hunter2"), cut, cut + "g",
                                   text + "0", twice, text + std::string(5000, '\n')}) {
    const Result<Key> key = Key::parse(wrong);
    ASSERT_FALSE(key);
    EXPECT_EQ(key.error().message.find("hunter2"), std::string::npos);
    EXPECT_EQ(key.error().message.find(text.substr(20, 8)), std::string::npos);
  }
  EXPECT_TRUE(rc::check([](const std::string& noise) { RC_ASSERT(!Key::parse(noise)); }));
}

TEST(SealedPages, OpenOnlyAtTheirOwnPlaceAndRound) {
  const session::DataKey key{Key::generate().value()};
  const std::vector plain(8192, std::byte{7});
  std::vector<std::byte> sealed(plain.size());
  Extent extent{Extent::Kind::kData, 1, {2, 2}};
  ASSERT_TRUE(PageCodec::create(key)->encode(extent, 4, plain, sealed));
  EXPECT_NE(sealed, plain);

  // Each thread has a codec of its own, and no two may use one nonce.
  const std::unique_ptr<PageCodec> codec = PageCodec::create(key);
  Extent again = extent;
  std::vector<std::byte> sealed_again(plain.size());
  ASSERT_TRUE(codec->encode(again, 4, plain, sealed_again));
  EXPECT_NE(again.seal->nonce, extent.seal->nonce);

  std::vector<std::byte> opened(plain.size());
  const std::vector<std::function<void(Extent&)>> changes{
      [](Extent& it) { ++it.region; },      [](Extent& it) { ++it.pages.first; },
      [](Extent& it) { ++it.pages.count; }, [](Extent& it) { ++it.seal->round; },
      [](Extent& it) { ++it.seal->nonce; }, [](Extent& it) { it.seal->tag[15] ^= std::byte{1}; }};
  for (const auto& change : changes) {
    Extent other = extent;
    change(other);
    EXPECT_FALSE(codec->decode(other, sealed, opened));
    EXPECT_EQ(opened, std::vector<std::byte>(plain.size()));
  }
  EXPECT_FALSE(
      PageCodec::create(session::DataKey{Key::generate().value()})->decode(extent, sealed, opened));
  EXPECT_TRUE(codec->decode(extent, sealed, opened));
  EXPECT_EQ(opened, plain);
}

// The key that both ends then export, if the handshake succeeds.
std::optional<std::string> shake_hands(const Key& clients, const Key& servers) {
  crypto::Tls client(crypto::Tls::Role::kClient, clients);
  crypto::Tls server(crypto::Tls::Role::kServer, servers);
  Result<std::vector<std::byte>> flight = client.advance({});
  for (crypto::Tls* end : {&server, &client, &server}) {
    if (flight) flight = end->advance(*flight);
  }
  if (!client.is_done() || !server.is_done()) return std::nullopt;
  EXPECT_EQ(client.export_key({}).text(), server.export_key({}).text());
  return client.export_key({}).text();
}

TEST(Tls, NeedsTheKeyAndGivesEachSessionAnother) {
  const Key key = Key::generate().value();
  EXPECT_NE(shake_hands(key, key).value(), shake_hands(key, key).value());
  EXPECT_FALSE(shake_hands(key, Key::generate().value()));
}

}  // namespace
}  // namespace verbena::migration
