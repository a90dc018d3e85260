#pragma once

#include <chrono>
#include <cstddef>
#include <functional>

#include "os/region.h"

namespace shm_tensor {

// Somebody else's connection that moves tagged messages, in order within a tag. A message may be
// shorter than its receive. Starting one never blocks, and every failure is thrown.
class Carrier {
 public:
  // Waits for a transfer's end. A timeout breaks the connection.
  using Wait = std::function<void(std::chrono::milliseconds)>;

  virtual ~Carrier() = default;
  virtual Wait send(Buffer bytes, std::size_t size, int tag) = 0;
  virtual Wait receive(Buffer bytes, std::size_t size, int tag) = 0;
};

}  // namespace shm_tensor
