#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "crypto/derive.hpp"
#include "errors/failure.hpp"

struct evp_cipher_ctx_st;

namespace verbena::crypto {

// AES-256-GCM under one key. One thread at a time uses it.
//
// `context` is not encrypted, but must be the same when opening. Input and output have the same
// size, and either coincide or do not overlap.
class Cipher {
 public:
  // Throws std::system_error if OpenSSL is unusable.
  explicit Cipher(const Key& key);

  // No two calls under one key may have the same nonce.
  Expected<Tag> seal(std::uint64_t nonce, std::span<const std::byte> context,
                     std::span<const std::byte> plain, std::span<std::byte> sealed);
  // If anything was altered, it fails and leaves zeros in `plain`.
  Expected<> open(std::uint64_t nonce, std::span<const std::byte> context,
                  std::span<const std::byte> sealed, Tag tag, std::span<std::byte> plain);

 private:
  enum class Direction { kOpen, kSeal };
  bool transform(Direction direction, std::uint64_t nonce, std::span<const std::byte> context,
                 std::span<const std::byte> input, std::span<std::byte> output);

  std::unique_ptr<evp_cipher_ctx_st, void (*)(evp_cipher_ctx_st*)> state_;
};

}  // namespace verbena::crypto
