#pragma once

#include <span>

#include "base/big_endian.hpp"
#include "base/try.hpp"
#include "crypto/cipher.hpp"
#include "migration/protocol/messages.hpp"

namespace verbena::migration {

// Encrypts the bytes of extents so that they open only at their own place, and in their own round.
// Every extent must have a seal. One thread at a time uses it.
class PageCipher {
 public:
  explicit PageCipher(const Key& key) : cipher_(key) {}

  // Fills in the seal's tag.
  Result<> seal(Extent& extent, std::span<const std::byte> plain, std::span<std::byte> sealed) {
    Seal& seal = extent.seal.value();
    const Binding binding = binding_of(extent);
    seal.tag =
        VERBENA_TRY(cipher_.seal(seal.nonce, std::as_bytes(std::span(&binding, 1)), plain, sealed));
    return {};
  }

  Result<> open(const Extent& extent, std::span<const std::byte> sealed,
                std::span<std::byte> plain) {
    const Seal& seal = extent.seal.value();
    const Binding binding = binding_of(extent);
    return cipher_.open(seal.nonce, std::as_bytes(std::span(&binding, 1)), sealed, seal.tag, plain);
  }

 private:
  struct Binding {
    Be32 region;
    Be64 first_page;
    Be64 page_count;
    Be32 round;
  };
  static Binding binding_of(const Extent& extent) {
    return {extent.region, extent.pages.first, extent.pages.count, extent.seal.value().round};
  }

  crypto::Cipher cipher_;
};

}  // namespace verbena::migration
