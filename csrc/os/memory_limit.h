#pragma once

#include <cstdint>
#include <string>

namespace shm_tensor {

struct MemoryRoom {
  std::uint64_t bytes;
  std::string limited_by;
};

// How much more this process can allocate before the kernel kills something for it.
// `root` is where /proc and /sys are found.
MemoryRoom memory_room(const std::string& root = "");

}  // namespace shm_tensor
