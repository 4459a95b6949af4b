#include "migration/transfer/page_codec.hpp"

#include <algorithm>

#include "base/big_endian.hpp"
#include "base/try.hpp"
#include "crypto/cipher.hpp"

namespace verbena::migration {
namespace {

std::uint64_t most_pages_to_encode(std::uint64_t page_size) {
  return std::max<std::uint64_t>(kMaxEncoded / page_size, 1);
}

bool is_too_long(const Extent& extent, std::uint64_t size) {
  return extent.pages.count > 1 && size > kMaxEncoded;
}

class PlainCodec final : public PageCodec {
 public:
  [[nodiscard]] bool is_plain() const override { return true; }
  [[nodiscard]] std::uint64_t most_pages(std::uint64_t /*page_size*/) const override {
    return kMaxTotalSize;
  }
  [[nodiscard]] Expected<> check(const Extent& extent, std::uint64_t /*size*/) const override {
    return extent.seal ? violation("a seal where none belongs") : Expected<>();
  }

  Expected<> encode(Extent& /*extent*/, std::uint32_t /*round*/, std::span<const std::byte> plain,
                    std::span<std::byte> encoded) override {
    std::ranges::copy(plain, encoded.begin());
    return {};
  }
  Expected<> decode(const Extent& /*extent*/, std::span<std::byte> encoded,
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
    return most_pages_to_encode(page_size);
  }
  [[nodiscard]] Expected<> check(const Extent& extent, std::uint64_t size) const override {
    if (extent.seal.has_value() != (extent.kind == Extent::Kind::kData)) {
      return violation(extent.seal ? "a seal where none belongs" : "pages without a seal");
    }
    return extent.seal && is_too_long(extent, size) ? violation("too many pages under one seal")
                                                    : Expected<>();
  }

  Expected<> encode(Extent& extent, std::uint32_t round, std::span<const std::byte> plain,
                    std::span<std::byte> encoded) override {
    Seal& seal = extent.seal.emplace(Seal{(*next_nonce_)++, round});
    const Binding binding = binding_of(extent);
    seal.tag = VERBENA_TRY(
        cipher_.seal(seal.nonce, std::as_bytes(std::span(&binding, 1)), plain, encoded));
    return {};
  }
  Expected<> decode(const Extent& extent, std::span<std::byte> encoded,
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

class CompressingCodec final : public PageCodec {
 public:
  explicit CompressingCodec(std::unique_ptr<PageCodec> inner) : inner_(std::move(inner)) {}

  [[nodiscard]] bool is_plain() const override { return inner_->is_plain(); }
  [[nodiscard]] std::uint64_t most_pages(std::uint64_t page_size) const override {
    return most_pages_to_encode(page_size);
  }
  [[nodiscard]] Expected<> check(const Extent& extent, std::uint64_t size) const override {
    if (extent.compressed_size != 0 &&
        (extent.kind != Extent::Kind::kData || extent.compressed_size >= size ||
         is_too_long(extent, size))) {
      return violation("compressed pages of an impossible size");
    }
    return inner_->check(extent, size);
  }

  void set_effort(compression::Effort effort) override { effort_ = effort; }
  Expected<> encode(Extent& extent, std::uint32_t round, std::span<const std::byte> plain,
                    std::span<std::byte> encoded) override {
    // Not in `encoded`, which the peer can read before it is encrypted.
    space_.resize(std::max(space_.size(), plain.size()));
    if (const auto compressed = compressor_.compress(plain, space_, effort_)) {
      extent.compressed_size = static_cast<std::uint32_t>(compressed->size());
      plain = *compressed;
    }
    return inner_->encode(extent, round, plain, encoded.first(plain.size()));
  }
  Expected<> decode(const Extent& extent, std::span<std::byte> encoded,
                    std::span<std::byte> plain) override {
    if (extent.compressed_size == 0) return inner_->decode(extent, encoded, plain);
    VERBENA_TRY(inner_->decode(extent, encoded, encoded));
    return decompressor_.decompress(encoded, plain);
  }

 private:
  const std::unique_ptr<PageCodec> inner_;
  compression::Compressor compressor_;
  compression::Effort effort_ = compression::Effort::kThorough;
  compression::Decompressor decompressor_;
  std::vector<std::byte> space_;
};

}  // namespace

std::unique_ptr<PageCodec> PageCodec::create(const std::optional<session::DataKey>& key,
                                             bool compresses) {
  if (compresses) return std::make_unique<CompressingCodec>(create(key));
  if (key) return std::make_unique<EncryptingCodec>(*key);
  return std::make_unique<PlainCodec>();
}

}  // namespace verbena::migration
