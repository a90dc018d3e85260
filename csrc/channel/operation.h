#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include "channel/claim.h"
#include "os/error.h"
#include "os/region.h"
#include "wire/frame.h"

namespace shm_tensor {

// A send or a receive. Fill in the first fields, start it, and read the rest once it is done.
struct Operation {
  std::int64_t tag = 0;
  std::shared_ptr<void> keepalive;  // Owns the caller's memory until the operation is done.

  std::atomic<bool> done{false};
  std::optional<Error> error;
  bool under_way = false;
};

// A payload that the CPU cannot read directly.
class Source {
 public:
  virtual ~Source() = default;
  virtual bool ready() = 0;
  virtual void read(std::byte* to, std::size_t offset, std::size_t length) = 0;
};

struct Send : Operation {
  Descriptor descriptor;
  const std::byte* data = nullptr;
  std::unique_ptr<Source> source;  // Instead of `data`.
};

// The start of a message that is still coming in.
struct Arrival {
  Buffer payload;
  std::size_t length = 0;
};

struct Receive : Operation {
  std::optional<Descriptor> expected;  // Another dtype or shape fails and leaves the message.
  bool as_bytes = false;               // Takes any message that is no larger than `expected`.
  std::byte* out = nullptr;            // Where to write it. Needs `expected`.
  std::shared_ptr<Claim> claim;        // Shared with receives on other channels.

  Descriptor descriptor;  // Also set on a mismatch.
  Arrival arrival;        // Its payload is empty if the bytes went to `out`.

  bool accepts(const Descriptor& message) const {
    if (!expected) return true;
    return as_bytes ? message.tensor_bytes() <= expected->tensor_bytes()
                    : expected->same_tensor_type(message);
  }
};

}  // namespace shm_tensor
