#pragma once

#include <cstdint>
#include <string>

namespace shm_tensor {

struct MemoryRoom {
  std::uint64_t bytes;
  std::string limited_by;
};

// Returns how much more this process can allocate before the out-of-memory killer acts. `root` is
// the folder that holds /proc and /sys.
MemoryRoom memory_room(const std::string& root = "");

}  // namespace shm_tensor
