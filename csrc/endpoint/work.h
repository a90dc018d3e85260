#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

#include "channel/operation.h"

namespace shm_tensor {

// A send or receive that goes on whether or not anybody waits for it. Thread-safe.
class Work {
 public:
  Work() = default;
  Work(const Work&) = delete;
  Work& operator=(const Work&) = delete;
  virtual ~Work() = default;

  // Waits for the end, and throws the error. Returns the tensor of a receive that has no `out`.
  // After a timeout it is still pending.
  virtual at::Tensor wait(const Deadline& deadline) = 0;
  // Whether it has succeeded, on the GPU too. Throws the error if it has failed.
  virtual bool is_completed() = 0;

  // Cancels it after a wait has failed. Returns false if that cannot be done.
  virtual bool withdraw() = 0;
  // After a timeout that came too late to withdraw it: returns whether it has succeeded after all.
  virtual bool settle() = 0;
  // Returns a withdrawn receive's place, for the one that replaces it.
  virtual Receive::Place place() const { return {}; }
  // Returns the rank in the group that served a receive from any source, or -1.
  virtual int source() const { return -1; }
};

using WorkPtr = std::shared_ptr<Work>;

}  // namespace shm_tensor
