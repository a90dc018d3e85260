#pragma once

#include <cstddef>
#include <cstdint>

#include "wire/checksum.h"

namespace shm_tensor {

// Adds the checksum of `size` bytes at `from` to the word at `sum`, and copies them to `to` unless
// that is 0. All three are device addresses. Returns a cudaError_t.
int launch_copy_checksum(std::uint64_t to, std::uint64_t from, std::size_t size, std::uint64_t sum,
                         void* stream);

using CopyChecksum = decltype(&launch_copy_checksum);

// One thread's share of the kernel. It is plain C++ so that tests can run it without a GPU.
SHM_TENSOR_HOST_DEVICE inline std::uint64_t copy_checksum_thread(
    unsigned char* __restrict__ to, const unsigned char* __restrict__ from, std::size_t size,
    std::size_t thread, std::size_t threads) {
  struct alignas(16) Pair {
    std::uint64_t first;
    std::uint64_t second;
  };
  const auto addresses =
      reinterpret_cast<std::uintptr_t>(to) | reinterpret_cast<std::uintptr_t>(from);
  const std::size_t pairs = addresses % sizeof(Pair) == 0 ? size / sizeof(Pair) : 0;

  std::uint64_t sum = 0;
  for (std::size_t i = thread; i < pairs; i += threads) {
    const Pair pair = reinterpret_cast<const Pair*>(from)[i];
    if (to != nullptr) reinterpret_cast<Pair*>(to)[i] = pair;
    sum += checksum_term(pair.first, 2 * i) + checksum_term(pair.second, 2 * i + 1);
  }
  // The tail, or all of a slice that starts at an odd address.
  for (std::size_t i = 2 * pairs + thread; i * 8 < size; i += threads) {
    std::uint64_t word = 0;
    for (std::size_t at = i * 8; at < size && at < i * 8 + 8; ++at) {
      word |= std::uint64_t{from[at]} << (at % 8 * 8);
      if (to != nullptr) to[at] = from[at];
    }
    sum += checksum_term(word, i);
  }
  return sum;
}

}  // namespace shm_tensor
