#pragma once

#include <chrono>
#include <cstddef>
#include <functional>

#include "os/region.h"

namespace shm_tensor {

// A connection that the relay borrows to move tagged messages, in order within each tag.
//
// A message may be shorter than its receive. Starting a transfer never blocks, and every failure is
// thrown.
class Carrier {
 public:
  // Waits for a transfer's end. A timeout breaks the connection.
  using Wait = std::function<void(std::chrono::milliseconds)>;

  virtual ~Carrier() = default;
  virtual Wait send(Buffer bytes, std::size_t size, int tag) = 0;
  virtual Wait receive(Buffer bytes, std::size_t size, int tag) = 0;
  // Fails the current and every later wait for a send. Any thread may call it.
  virtual void abort_sends() = 0;
};

}  // namespace shm_tensor
