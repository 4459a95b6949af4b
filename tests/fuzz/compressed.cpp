// A peer's compressed bytes, for the engine or the tunnel.

#include "compression/zstd.hpp"
#include "fuzz/target.hpp"

namespace verbena::fuzz::compressed {
namespace {

constexpr std::size_t kUnit = 1024;

// The first byte says how much the peer claims to send.
bool run(View input) {
  if (input.empty()) return false;
  Bytes plain((std::to_integer<std::size_t>(input[0]) + 1) * kUnit);
  compression::Decompressor decompressor;
  if (!decompressor.decompress(input.subspan(1), plain)) return false;

  // The library has no sanitizer, so this shows that it wrote every byte and no other.
  Bytes again(plain.size() + kUnit, std::byte{0xff});
  require(
      decompressor.decompress(input.subspan(1), std::span(again).first(plain.size())).has_value(),
      "it succeeds again");
  plain.resize(again.size(), std::byte{0xff});
  require(again == plain, "it fills exactly the space that it was given");
  return true;
}

std::vector<Bytes> seeds() {
  std::vector<Bytes> all;
  for (const std::size_t units : {1, 4, 64}) {
    Bytes plain(units * kUnit);
    for (std::size_t i = 0; i < plain.size(); ++i)
      plain[i] = static_cast<std::byte>(i * i % 1021 % 7);
    Bytes& seed = all.emplace_back(1 + plain.size(), static_cast<std::byte>(units - 1));
    seed.resize(
        1 + compression::Compressor().compress(plain, std::span(seed).subspan(1)).value().size());
  }
  return all;
}

const bool is_added = add_target("compressed", {run, seeds});

}  // namespace
}  // namespace verbena::fuzz::compressed
