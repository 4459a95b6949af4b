#pragma once

// Each piece is one zstd frame of its own. Both classes are for one thread at a time, and take
// their memory at first use.

#include <zstd.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "errors/failure.hpp"

namespace verbena::compression {

// A hasty compressor is about a third faster, and its output an eighth longer.
enum class Effort : std::uint8_t { kThorough, kHasty };

struct FreeContext {
  void operator()(ZSTD_CCtx* context) const noexcept { ZSTD_freeCCtx(context); }
  void operator()(ZSTD_DCtx* context) const noexcept { ZSTD_freeDCtx(context); }
};

class Compressor {
 public:
  // The front of `space`, which is as long as `plain` and apart from it. Nothing if too little is
  // saved to be worth decompressing, or if there is no memory to try with.
  std::optional<std::span<std::byte>> compress(std::span<const std::byte> plain,
                                               std::span<std::byte> space,
                                               Effort effort = Effort::kThorough);

 private:
  std::unique_ptr<ZSTD_CCtx, FreeContext> context_;
};

class Decompressor {
 public:
  // Fails unless the peer's bytes fill `plain` exactly. Whatever they claim, it takes no more
  // memory.
  Expected<> decompress(std::span<const std::byte> compressed, std::span<std::byte> plain);

 private:
  std::unique_ptr<ZSTD_DCtx, FreeContext> context_;
};

}  // namespace verbena::compression
