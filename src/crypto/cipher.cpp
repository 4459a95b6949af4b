#include "crypto/cipher.hpp"

#include <openssl/evp.h>

#include <algorithm>

#include "base/big_endian.hpp"
#include "crypto/openssl.hpp"

namespace verbena::crypto {

Cipher::Cipher(const Key& key) : state_(EVP_CIPHER_CTX_new(), EVP_CIPHER_CTX_free) {
  require(state_ && EVP_EncryptInit_ex(state_.get(), EVP_aes_256_gcm(), nullptr,
                                       octets(key.bytes()), nullptr) == 1,
          "set up AES-256-GCM");
}

bool Cipher::transform(Direction direction, std::uint64_t nonce, std::span<const std::byte> context,
                       std::span<const std::byte> input, std::span<std::byte> output) {
  const struct {
    Be32 zero;
    Be64 count;
  } vector{0, nonce};
  static_assert(sizeof vector == 12);
  const auto update = [&](unsigned char* target, std::span<const std::byte> bytes) {
    int written = 0;
    return bytes.empty() || EVP_CipherUpdate(state_.get(), target, &written, octets(bytes),
                                             static_cast<int>(bytes.size())) == 1;
  };
  return EVP_CipherInit_ex(state_.get(), nullptr, nullptr, nullptr,
                           octets(std::as_bytes(std::span(&vector, 1))),
                           direction == Direction::kSeal ? 1 : 0) == 1 &&
         update(nullptr, context) && update(writable(output), input);
}

Expected<Tag> Cipher::seal(std::uint64_t nonce, std::span<const std::byte> context,
                           std::span<const std::byte> plain, std::span<std::byte> sealed) {
  Tag tag{};
  int none = 0;  // GCM holds no bytes back for the last call.
  if (transform(Direction::kSeal, nonce, context, plain, sealed) &&
      EVP_CipherFinal_ex(state_.get(), writable(tag), &none) == 1 &&
      EVP_CIPHER_CTX_ctrl(state_.get(), EVP_CTRL_AEAD_GET_TAG, sizeof tag, tag.data()) == 1) {
    return tag;
  }
  return fail(ErrorCode::kSystem, "OpenSSL cannot encrypt: " + take_failure());
}

Expected<> Cipher::open(std::uint64_t nonce, std::span<const std::byte> context,
                        std::span<const std::byte> sealed, Tag tag, std::span<std::byte> plain) {
  int none = 0;
  if (transform(Direction::kOpen, nonce, context, sealed, plain) &&
      EVP_CIPHER_CTX_ctrl(state_.get(), EVP_CTRL_AEAD_SET_TAG, sizeof tag, tag.data()) == 1 &&
      EVP_CipherFinal_ex(state_.get(), writable(tag), &none) == 1) {
    return {};
  }
  ERR_clear_error();
  std::ranges::fill(plain, std::byte{});
  return connection_failure("something was altered or replayed on the way");
}

}  // namespace verbena::crypto
