#include "os/copy.h"

#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include "os/neon.h"
#endif

namespace shm_tensor {

#if defined(__x86_64__)

Simd best_simd() {
  if (__builtin_cpu_supports("avx512f")) return Simd::kAvx512;
  return __builtin_cpu_supports("avx2") ? Simd::kAvx2 : Simd::kNone;
}

namespace {

// Copies whole cache lines with non-temporal stores. Returns the number of bytes copied.
__attribute__((target("avx2"))) std::size_t stream_lines(std::byte* to, const std::byte* from,
                                                         std::size_t size) {
  const auto* source = reinterpret_cast<const __m256i_u*>(from);
  auto* target = reinterpret_cast<__m256i*>(to);
  const std::size_t vectors = size / 64 * 2;
  for (std::size_t i = 0; i < vectors; i += 2) {
    const __m256i low = _mm256_loadu_si256(source + i);
    const __m256i high = _mm256_loadu_si256(source + i + 1);
    _mm256_stream_si256(target + i, low);
    _mm256_stream_si256(target + i + 1, high);
  }
  _mm_sfence();  // A release store does not order non-temporal stores.
  return vectors * sizeof(__m256i);
}

}  // namespace

#elif defined(__aarch64__)

Simd best_simd() { return Simd::kNeon; }

namespace {

std::size_t stream_lines(std::byte* to, const std::byte* from, std::size_t size) {
  const std::size_t bulk = size / 64 * 64;
  for (std::size_t at = 0; at < bulk; at += 64) {
    const auto* line = reinterpret_cast<const std::uint8_t*>(from + at);
    const uint8x16_t parts[] = {vld1q_u8(line), vld1q_u8(line + 16), vld1q_u8(line + 32),
                                vld1q_u8(line + 48)};
    stream_pair(to + at, parts[0], parts[1]);
    stream_pair(to + at + 32, parts[2], parts[3]);
  }
  return bulk;
}

}  // namespace

#else

Simd best_simd() { return Simd::kNone; }

#endif

void copy_bytes(std::byte* to, const std::byte* from, std::size_t size,
                [[maybe_unused]] Stores stores) {
  std::size_t done = 0;
#if defined(__x86_64__) || defined(__aarch64__)
  if (stores == Stores::kPastCache && best_simd() != Simd::kNone)
    done = stream_lines(to, from, size);
#endif
  if (done < size) std::memcpy(to + done, from + done, size - done);
}

}  // namespace shm_tensor
