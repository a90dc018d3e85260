#pragma once

#include <cstddef>
#include <cstdint>

namespace shm_tensor {

// Adds the checksum of `size` bytes at `from` to the word at `sum`, and copies them to `to` unless
// that is 0. All three are device addresses. Returns a cudaError_t.
int launch_copy_checksum(std::uint64_t to, std::uint64_t from, std::size_t size, std::uint64_t sum,
                         void* stream);

using CopyChecksum = decltype(&launch_copy_checksum);

}  // namespace shm_tensor
