#include "wire/checksum.h"

#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace shm_tensor {
namespace {

constexpr std::size_t kWord = sizeof(std::uint64_t);

std::uint64_t sum_scalar(std::byte* copy, const std::byte* data, std::size_t size,
                         std::uint64_t index) {
  std::uint64_t sum = 0;
  std::size_t at = 0;
  for (; at + kWord <= size; at += kWord) {
    std::uint64_t word = 0;
    std::memcpy(&word, data + at, kWord);
    if (copy != nullptr) std::memcpy(copy + at, &word, kWord);
    sum += checksum_term(word, index++);
  }
  if (at == size) return sum;
  std::uint64_t word = 0;
  std::memcpy(&word, data + at, size - at);
  if (copy != nullptr) std::memcpy(copy + at, &word, size - at);
  return sum + checksum_term(word, index);
}

#if defined(__x86_64__)

// One loop for each width. A template cannot do it: the target attribute takes no parameter.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define SHM_TENSOR_VECTOR_SUM(name, isa, Native, multiply, stream)                        \
  __attribute__((target(isa))) std::uint64_t name(std::byte* copy, const std::byte* data, \
                                                  std::size_t size, std::uint64_t index,  \
                                                  Stores stores) {                        \
    using Lanes = std::uint64_t __attribute__((vector_size(sizeof(Native))));             \
    constexpr std::size_t kLanes = sizeof(Lanes) / kWord;                                 \
    Lanes keys{};                                                                         \
    for (std::size_t i = 0; i < kLanes; ++i) keys[i] = (index + i + 1) * kChecksumStride; \
    Lanes sums{};                                                                         \
    for (std::size_t at = 0; at < size; at += sizeof(Lanes)) {                            \
      Lanes words;                                                                        \
      std::memcpy(&words, data + at, sizeof words);                                       \
      if (copy != nullptr && stores == Stores::kPastCache) {                              \
        stream(reinterpret_cast<Native*>(copy + at), (Native)words);                      \
      } else if (copy != nullptr) {                                                       \
        std::memcpy(copy + at, &words, sizeof words);                                     \
      }                                                                                   \
      const Lanes keyed = words ^ keys;                                                   \
      sums += (Lanes)multiply((Native)keyed, (Native)(keyed >> 32));                      \
      sums += words << 32 | words >> 32;                                                  \
      keys += kLanes * kChecksumStride;                                                   \
    }                                                                                     \
    if (stores == Stores::kPastCache) _mm_sfence();                                       \
    std::uint64_t sum = 0;                                                                \
    for (std::size_t i = 0; i < kLanes; ++i) sum += sums[i];                              \
    return sum;                                                                           \
  }
// NOLINTEND(bugprone-macro-parentheses)

// The unmasked form sets off a false "uninitialized" warning in gcc 12's own header.
#define SHM_TENSOR_MULTIPLY_512(a, b) _mm512_maskz_mul_epu32(0xff, a, b)
SHM_TENSOR_VECTOR_SUM(sum_avx2, "avx2", __m256i, _mm256_mul_epu32, _mm256_stream_si256)
SHM_TENSOR_VECTOR_SUM(sum_avx512, "avx512f", __m512i, SHM_TENSOR_MULTIPLY_512, _mm512_stream_si512)

#endif

}  // namespace

std::uint64_t checksum(std::byte* copy, const std::byte* data, std::size_t size,
                       std::uint64_t position, [[maybe_unused]] Stores stores,
                       [[maybe_unused]] Simd simd) {
  std::uint64_t sum = 0;
  std::size_t bulk = 0;
#if defined(__x86_64__)
  if (simd != Simd::kNone) {
    bulk = size / sizeof(__m512i) * sizeof(__m512i);
    sum =
        (simd == Simd::kAvx512 ? sum_avx512 : sum_avx2)(copy, data, bulk, position / kWord, stores);
  }
#endif
  return sum + sum_scalar(copy == nullptr ? nullptr : copy + bulk, data + bulk, size - bulk,
                          (position + bulk) / kWord);
}

}  // namespace shm_tensor
