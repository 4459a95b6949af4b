#include "compression/zstd.hpp"

#include <algorithm>
#include <array>
#include <new>

namespace verbena::compression {
namespace {

constexpr std::size_t kLeastSavedShare = 16;
// The library also reads older formats, whose decoders allocate what a frame asks for.
constexpr std::array kMagic{std::byte{0x28}, std::byte{0xb5}, std::byte{0x2f}, std::byte{0xfd}};

bool is_one_frame(std::span<const std::byte> bytes) {
  return bytes.size() > kMagic.size() && std::ranges::equal(bytes.first(kMagic.size()), kMagic) &&
         ZSTD_findFrameCompressedSize(bytes.data(), bytes.size()) == bytes.size();
}

}  // namespace

std::optional<std::span<std::byte>> Compressor::compress(std::span<const std::byte> plain,
                                                         std::span<std::byte> space,
                                                         Effort effort) {
  if (!context_) context_.reset(ZSTD_createCCtx());
  if (!context_ || plain.size() < kLeastSavedShare) return std::nullopt;
  const std::size_t size = ZSTD_compressCCtx(
      context_.get(), space.data(), plain.size() - plain.size() / kLeastSavedShare, plain.data(),
      plain.size(), effort == Effort::kThorough ? 1 : -2);
  return ZSTD_isError(size) != 0 ? std::nullopt : std::optional(space.first(size));
}

Expected<> Decompressor::decompress(std::span<const std::byte> compressed,
                                    std::span<std::byte> plain) {
  if (!context_) context_.reset(ZSTD_createDCtx());
  if (!context_) throw std::bad_alloc();
  if (is_one_frame(compressed) &&
      ZSTD_decompressDCtx(context_.get(), plain.data(), plain.size(), compressed.data(),
                          compressed.size()) == plain.size()) {
    return {};
  }
  return tl::unexpected(Failure(ErrorCode::kPeerFailed,
                                "the peer sent compressed bytes that are damaged",
                                Cause::kProtocolViolation));
}

}  // namespace verbena::compression
