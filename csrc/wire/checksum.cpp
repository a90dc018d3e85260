#include "wire/checksum.h"

#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include "os/neon.h"
#endif

namespace shm_tensor {
namespace {

constexpr std::size_t kWord = sizeof(std::uint64_t);
constexpr std::size_t kLine = 64;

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

std::uint64_t sum_lines(std::byte* copy, const std::byte* data, std::size_t size,
                        std::uint64_t index, Stores stores, Simd simd) {
  return (simd == Simd::kAvx512 ? sum_avx512 : sum_avx2)(copy, data, size, index, stores);
}

#elif defined(__aarch64__)

// The sum over every other group of four words. Two of these keep four multiplications in flight.
class HalfLineSum {
 public:
  explicit HalfLineSum(std::uint64_t index)
      : keys_{{(index + 1) * kChecksumStride, (index + 2) * kChecksumStride},
              {(index + 3) * kChecksumStride, (index + 4) * kChecksumStride}} {}

  // Adds the 32 bytes at `at`, and copies them unless `copy` is null.
  void add(std::byte* copy, const std::byte* data, std::size_t at, Stores stores) {
    uint32x4_t words[2];
    std::memcpy(&words[0], data + at, 16);
    std::memcpy(&words[1], data + at + 16, 16);
    if (copy != nullptr && stores == Stores::kPastCache) {
      stream_pair(copy + at, vreinterpretq_u8_u32(words[0]), vreinterpretq_u8_u32(words[1]));
    } else if (copy != nullptr) {
      std::memcpy(copy + at, &words[0], 16);
      std::memcpy(copy + at + 16, &words[1], 16);
    }
    const uint32x4_t first = words[0] ^ vreinterpretq_u32_u64(keys_[0]);
    const uint32x4_t second = words[1] ^ vreinterpretq_u32_u64(keys_[1]);
    const uint32x4_t lows = vuzp1q_u32(first, second);
    const uint32x4_t highs = vuzp2q_u32(first, second);
    sums_[0] = vmlal_u32(sums_[0] + swapped(words[0]), vget_low_u32(lows), vget_low_u32(highs));
    sums_[1] = vmlal_high_u32(sums_[1] + swapped(words[1]), lows, highs);
    keys_[0] += kLine / kWord * kChecksumStride;
    keys_[1] += kLine / kWord * kChecksumStride;
  }

  std::uint64_t total() const { return vaddvq_u64(sums_[0] + sums_[1]); }

 private:
  static uint64x2_t swapped(uint32x4_t words) { return vreinterpretq_u64_u32(vrev64q_u32(words)); }

  uint64x2_t keys_[2];
  uint64x2_t sums_[2]{};
};

std::uint64_t sum_lines(std::byte* copy, const std::byte* data, std::size_t size,
                        std::uint64_t index, Stores stores, Simd /*simd*/) {
  HalfLineSum front(index);
  HalfLineSum back(index + 4);
  for (std::size_t at = 0; at < size; at += kLine) {
    front.add(copy, data, at, stores);
    back.add(copy, data, at + kLine / 2, stores);
  }
  return front.total() + back.total();
}

#endif

}  // namespace

std::uint64_t checksum(std::byte* copy, const std::byte* data, std::size_t size,
                       std::uint64_t position, [[maybe_unused]] Stores stores,
                       [[maybe_unused]] Simd simd) {
  std::uint64_t sum = 0;
  std::size_t bulk = 0;
#if defined(__x86_64__) || defined(__aarch64__)
  if (simd != Simd::kNone) {
    bulk = size / kLine * kLine;
    sum = sum_lines(copy, data, bulk, position / kWord, stores, simd);
  }
#endif
  return sum + sum_scalar(copy == nullptr ? nullptr : copy + bulk, data + bulk, size - bulk,
                          (position + bulk) / kWord);
}

}  // namespace shm_tensor
