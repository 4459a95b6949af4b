#pragma once

#include "crypto/cipher.hpp"
#include "session/credentials.hpp"

namespace verbena::tunnel {

// Encrypts one direction's long chunks; short ones travel in messages, which the session protects.
//
// A chunk is encrypted once, and sent again as it is after a break. So a stream keeps its first
// key, and the nonce is the chunk's position and direction.
class ChunkCipher {
 public:
  ChunkCipher(const std::optional<session::DataKey>& key, session::End from)
      : direction_(from == session::End::kSender ? 0 : 1) {
    if (key) cipher_.emplace(key->key);
  }

  Expected<crypto::Tag> seal(std::uint64_t position, std::span<const std::byte> plain,
                             std::span<std::byte> sealed) {
    if (cipher_) return cipher_->seal(2 * position + direction_, {}, plain, sealed);
    std::ranges::copy(plain, sealed.begin());
    return crypto::Tag();
  }

  Expected<> open(std::uint64_t position, std::span<std::byte> bytes, const crypto::Tag& tag) {
    return cipher_ ? cipher_->open(2 * position + direction_, {}, bytes, tag, bytes) : Expected<>();
  }

 private:
  std::uint64_t direction_;
  std::optional<crypto::Cipher> cipher_;
};

}  // namespace verbena::tunnel
