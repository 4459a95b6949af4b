#include "crypto/derive.hpp"

#include <openssl/hmac.h>
#include <openssl/kdf.h>

#include <algorithm>
#include <memory>

#include "crypto/openssl.hpp"

namespace verbena::crypto {

Key derive(const Key& key, std::string_view purpose) {
  const std::unique_ptr<EVP_PKEY_CTX, decltype(&EVP_PKEY_CTX_free)> hkdf(
      EVP_PKEY_CTX_new_id(EVP_PKEY_HKDF, nullptr), EVP_PKEY_CTX_free);
  std::array<std::byte, Key::kSize> bytes{};
  std::size_t size = bytes.size();
  require(hkdf && EVP_PKEY_derive_init(hkdf.get()) == 1 &&
              EVP_PKEY_CTX_set_hkdf_md(hkdf.get(), EVP_sha256()) == 1 &&
              EVP_PKEY_CTX_set1_hkdf_key(hkdf.get(), octets(key.bytes()), Key::kSize) == 1 &&
              EVP_PKEY_CTX_add1_hkdf_info(hkdf.get(), octets(std::as_bytes(std::span(purpose))),
                                          static_cast<int>(purpose.size())) == 1 &&
              EVP_PKEY_derive(hkdf.get(), writable(bytes), &size) == 1,
          "derive a key");
  const Key derived(bytes);
  OPENSSL_cleanse(bytes.data(), bytes.size());
  return derived;
}

Tag sign(const Key& key, std::span<const std::byte> bytes) {
  std::array<std::byte, EVP_MAX_MD_SIZE> whole{};
  require(HMAC(EVP_sha256(), key.bytes().data(), Key::kSize, octets(bytes), bytes.size(),
               writable(whole), nullptr) != nullptr,
          "compute an HMAC");
  Tag tag;
  std::copy_n(whole.begin(), tag.size(), tag.begin());
  return tag;
}

bool are_equal(const Tag& one, const Tag& other) {
  return CRYPTO_memcmp(one.data(), other.data(), one.size()) == 0;
}

}  // namespace verbena::crypto
