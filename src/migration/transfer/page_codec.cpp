#include "migration/transfer/page_codec.hpp"

#include <algorithm>

#include "base/big_endian.hpp"
#include "base/try.hpp"
#include "crypto/cipher.hpp"

namespace verbena::migration {
namespace {

class PlainCodec final : public PageCodec {
 public:
  [[nodiscard]] bool is_plain() const override { return true; }
  [[nodiscard]] std::uint64_t most_pages(std::uint64_t /*page_size*/) const override {
    return kMaxTotalSize;
  }
  [[nodiscard]] Expected<> check(const Extent& extent, std::uint64_t /*size*/) const override {
    return extent.seal ? violation("a seal where none belongs") : Expected<>();
  }

  Expected<> encode(Extent& extent, std::uint32_t /*round*/, std::span<const std::byte> plain,
                    std::span<std::byte> encoded) override {
    return decode(extent, plain, encoded);
  }
  Expected<> decode(const Extent& /*extent*/, std::span<const std::byte> encoded,
                    std::span<std::byte> plain) override {
    if (encoded.data() != plain.data()) std::ranges::copy(encoded, plain.begin());
    return {};
  }
};

// Seals each extent so that it opens only at its own place, and in its own round.
class EncryptingCodec final : public PageCodec {
 public:
  explicit EncryptingCodec(const session::DataKey& key)
      : cipher_(key.key), next_nonce_(key.next_nonce) {}

  [[nodiscard]] bool is_plain() const override { return false; }
  [[nodiscard]] std::uint64_t most_pages(std::uint64_t page_size) const override {
    return std::max<std::uint64_t>(kMaxSealed / page_size, 1);
  }
  [[nodiscard]] Expected<> check(const Extent& extent, std::uint64_t size) const override {
    if (extent.seal.has_value() != (extent.kind == Extent::Kind::kData)) {
      return violation(extent.seal ? "a seal where none belongs" : "pages without a seal");
    }
    const bool is_too_long = extent.seal && extent.pages.count > 1 && size > kMaxSealed;
    return is_too_long ? violation("too many pages under one seal") : Expected<>();
  }

  Expected<> encode(Extent& extent, std::uint32_t round, std::span<const std::byte> plain,
                    std::span<std::byte> encoded) override {
    Seal& seal = extent.seal.emplace(Seal{(*next_nonce_)++, round});
    const Binding binding = binding_of(extent);
    seal.tag = VERBENA_TRY(
        cipher_.seal(seal.nonce, std::as_bytes(std::span(&binding, 1)), plain, encoded));
    return {};
  }
  Expected<> decode(const Extent& extent, std::span<const std::byte> encoded,
                    std::span<std::byte> plain) override {
    const Seal& seal = extent.seal.value();
    const Binding binding = binding_of(extent);
    return cipher_.open(seal.nonce, std::as_bytes(std::span(&binding, 1)), encoded, seal.tag,
                        plain);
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
  const std::shared_ptr<std::atomic<std::uint64_t>> next_nonce_;
};

}  // namespace

std::unique_ptr<PageCodec> PageCodec::create(const std::optional<session::DataKey>& key) {
  if (key) return std::make_unique<EncryptingCodec>(*key);
  return std::make_unique<PlainCodec>();
}

}  // namespace verbena::migration
