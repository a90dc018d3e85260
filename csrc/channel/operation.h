#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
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

struct Send : Operation {
  Descriptor descriptor;
  const std::byte* data = nullptr;
  // How much of `data` a GPU has written, if one is writing it. It must not wait.
  std::function<std::size_t()> bytes_ready;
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
  bool host_only = false;              // A GPU tensor fails, and leaves the message.
  std::shared_ptr<Claim> claim;        // Shared with receives on other channels.

  Descriptor descriptor;  // Also set on a mismatch.
  Arrival arrival;        // Its payload is empty if the bytes went to `out`.

  bool accepts(const Descriptor& message) const {
    if (host_only && message.placement != Placement::kHost) return false;
    if (!expected) return true;
    return as_bytes ? message.tensor_bytes() <= expected->tensor_bytes()
                    : expected->same_tensor_type(message);
  }
};

}  // namespace shm_tensor
