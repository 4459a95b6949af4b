#include "memory/zero.hpp"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include <cstdint>
#include <vector>

// A device may be writing to the memory, and the application may have poisoned some of its bytes.
#define VERBENA_READS_LIVE_MEMORY __attribute__((no_sanitize("thread", "address")))

namespace verbena::memory {
namespace {

using Bytes = std::span<const std::byte>;
constexpr std::size_t kLine = 64;

VERBENA_READS_LIVE_MEMORY bool tail_is_zero(Bytes bytes) {
  for (const std::byte byte : bytes.last(bytes.size() % kLine)) {
    if (byte != std::byte{0}) return false;
  }
  return true;
}

VERBENA_READS_LIVE_MEMORY bool is_zero_portable(Bytes bytes) {
  using Word [[gnu::may_alias, gnu::aligned(1)]] = std::uint64_t;
  for (std::size_t at = 0; at + kLine <= bytes.size(); at += kLine) {
    const Word* word = reinterpret_cast<const Word*>(&bytes[at]);
    if ((word[0] | word[1] | word[2] | word[3] | word[4] | word[5] | word[6] | word[7]) != 0) {
      return false;
    }
  }
  return tail_is_zero(bytes);
}

#if defined(__x86_64__)

VERBENA_READS_LIVE_MEMORY __attribute__((target("avx512f"))) bool is_zero_avx512(Bytes bytes) {
  for (std::size_t at = 0; at + kLine <= bytes.size(); at += kLine) {
    const __m512i line = _mm512_loadu_si512(&bytes[at]);
    if (_mm512_test_epi64_mask(line, line) != 0) return false;
  }
  return tail_is_zero(bytes);
}

VERBENA_READS_LIVE_MEMORY __attribute__((target("avx2"))) bool is_zero_avx2(Bytes bytes) {
  for (std::size_t at = 0; at + kLine <= bytes.size(); at += kLine) {
    const auto* halves = reinterpret_cast<const __m256i*>(&bytes[at]);
    const __m256i line =
        _mm256_or_si256(_mm256_loadu_si256(halves), _mm256_loadu_si256(halves + 1));
    if (_mm256_testz_si256(line, line) == 0) return false;
  }
  return tail_is_zero(bytes);
}

#elif defined(__aarch64__)

VERBENA_READS_LIVE_MEMORY bool is_zero_neon(Bytes bytes) {
  for (std::size_t at = 0; at + kLine <= bytes.size(); at += kLine) {
    const uint8x16x4_t line = vld1q_u8_x4(reinterpret_cast<const std::uint8_t*>(&bytes[at]));
    const uint8x16_t any =
        vorrq_u8(vorrq_u8(line.val[0], line.val[1]), vorrq_u8(line.val[2], line.val[3]));
    if (vmaxvq_u8(any) != 0) return false;
  }
  return tail_is_zero(bytes);
}

#endif

std::vector<ZeroDetector> usable_detectors() {
  std::vector<ZeroDetector> detectors;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f")) detectors.push_back({"AVX-512", is_zero_avx512});
  if (__builtin_cpu_supports("avx2")) detectors.push_back({"AVX2", is_zero_avx2});
#elif defined(__aarch64__)
  detectors.push_back({"NEON", is_zero_neon});
#endif
  detectors.push_back({"portable", is_zero_portable});
  return detectors;
}

}  // namespace

std::span<const ZeroDetector> zero_detectors() {
  static const std::vector<ZeroDetector> detectors = usable_detectors();
  return detectors;
}

bool is_zero(Bytes bytes) {
  static const auto best = zero_detectors().front().is_zero;
  return best(bytes);
}

}  // namespace verbena::memory
