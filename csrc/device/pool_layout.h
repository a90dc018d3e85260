#pragma once

#include <array>
#include <cstdint>

#include "wire/device.h"

// A device pool is its blocks, then one checksum for each slot, then the handshake's pattern.
namespace shm_tensor::cuda {

using Pattern = std::array<std::uint8_t, 1024>;

constexpr std::uint64_t sum_offset(std::uint64_t pool_bytes, std::uint64_t slot) {
  return pool_bytes + slot * sizeof(std::uint64_t);
}

constexpr std::uint64_t pattern_offset(std::uint64_t pool_bytes) {
  return sum_offset(pool_bytes, kDeviceSlots);
}

inline Pattern known_pattern() {
  Pattern pattern{};
  for (std::size_t i = 0; i < pattern.size(); ++i) pattern[i] = static_cast<std::uint8_t>(i % 251);
  return pattern;
}

}  // namespace shm_tensor::cuda
