#pragma once

// For Arm only, and apart from copy.h because nvcc cannot read gcc's arm_neon.h.

#include <arm_neon.h>

#include <cstddef>

namespace shm_tensor {

// Writes 32 bytes with a non-temporal store. Unlike on x86, a release store orders it.
inline void stream_pair(std::byte* to, uint8x16_t low, uint8x16_t high) {
  auto& target = *reinterpret_cast<std::byte(*)[32]>(to);
  asm("stnp %q1, %q2, %0" : "=Q"(target) : "w"(low), "w"(high));
}

}  // namespace shm_tensor
