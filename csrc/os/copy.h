#pragma once

#include <cstddef>
#include <cstdint>

namespace shm_tensor {

// The vector instructions to use, from the narrowest. They are chosen at run time, so one wheel
// suits every processor of its kind. Grace's SVE is no wider than NEON.
#if defined(__aarch64__)
enum class Simd : std::uint8_t { kNone, kNeon };
#else
enum class Simd : std::uint8_t { kNone, kAvx2, kAvx512 };
#endif
Simd best_simd();

// Whether a copy uses ordinary stores or non-temporal ones, which bypass the cache.
//
// Non-temporal stores save reading the destination first. They pay off for more data than the cache
// would keep anyway, which memcpy cannot know when it is given one chunk at a time.
enum class Stores : std::uint8_t { kCached, kPastCache };

constexpr std::size_t kBeyondCache = 8 << 20;

inline Stores stores_for(const std::byte* to, std::size_t whole_size) {
  const bool aligned = reinterpret_cast<std::uintptr_t>(to) % 64 == 0;
  return aligned && whole_size >= kBeyondCache ? Stores::kPastCache : Stores::kCached;
}

void copy_bytes(std::byte* to, const std::byte* from, std::size_t size, Stores stores);

}  // namespace shm_tensor
