#pragma once

#include <cstddef>
#include <cstdint>

#include "os/copy.h"

#ifdef __CUDACC__
#define SHM_TENSOR_HOST_DEVICE __host__ __device__
#else
#define SHM_TENSOR_HOST_DEVICE
#endif

// A message's checksum is the sum, modulo 2^64, of one term per 8-byte word (the last padded with
// zeros). A sum can be taken in any order: by pieces, in vector lanes, or by a GPU's threads.
// It catches accidents, not attacks.
namespace shm_tensor {

constexpr std::uint64_t kChecksumStride = 0x9e3779b97f4a7c15;  // 2^64 / the golden ratio

// Returns one word's term of the checksum.
//
// The product ties the word to its position. Adding the swapped word makes any change within one
// half show, even when the other factor is zero.
SHM_TENSOR_HOST_DEVICE inline std::uint64_t checksum_term(std::uint64_t word, std::uint64_t index) {
  const std::uint64_t keyed = word ^ ((index + 1) * kChecksumStride);
  return (keyed & 0xffffffff) * (keyed >> 32) + (word << 32 | word >> 32);
}

// Returns the checksum of `size` bytes that start at `position`, a multiple of 8, in their message.
// Also copies them to `copy`, unless that is null.
std::uint64_t checksum(std::byte* copy, const std::byte* data, std::size_t size,
                       std::uint64_t position, Stores stores = Stores::kCached,
                       Simd simd = best_simd());

}  // namespace shm_tensor
