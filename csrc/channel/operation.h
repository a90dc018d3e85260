#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "channel/claim.h"
#include "channel/record.h"
#include "os/error.h"
#include "os/region.h"
#include "wire/frame.h"

namespace shm_tensor {

// A send or a receive. The caller fills in the tag, the label and the input fields, and starts it.
// The other fields may be read once `done` is set.
struct Operation : RecordHeader {
  virtual ~Operation() = default;
  // Returns the tensor's type and shape if they are known yet, and otherwise null.
  virtual const Descriptor* known_tensor() const = 0;

  void note_wait(Clock::time_point now) {
    if (wait_began == Clock::time_point()) wait_began = now;
  }

  // Notes for the record that a wait has timed out, and throws.
  [[noreturn]] void time_out(bool is_backlog_full, const Error& timeout) {
    timeout_text = timeout.what();
    timed_out_at = Clock::now();
    backlog_full = is_backlog_full;
    throw timeout;
  }

  std::shared_ptr<void> keepalive;  // Owns the caller's memory until the operation is done.

  std::atomic<bool> done{false};
  std::optional<Error> error;
  bool is_withdrawn = false;
  bool under_way = false;
  bool wants_pieces = false;  // A receive that has sent kWaiting.

  // These serve only its record.
  int waiters = 0;
  Clock::time_point last_polled;
  std::string timeout_text;  // Set if the last wait timed out.
  Clock::time_point timed_out_at;
};

// A tensor for the eager path: small, not empty, contiguous and on the host. It must stay in place
// during the call.
struct EagerTensor : Subject {
  static constexpr std::size_t kMaxBytes = 256 << 10;

  std::uint8_t dtype;
  std::uint8_t item_bytes;
  std::uint8_t dim_count;  // Frame::kInlineDims at most.
  const std::int64_t* dims;
  std::byte* data;
  std::size_t size;
};

struct Send : Operation {
  const Descriptor* known_tensor() const override { return &descriptor; }

  Descriptor descriptor;
  const std::byte* data = nullptr;
  bool may_hand_over = true;  // If `data` is a block of the pool, the peer gets that very block.
  // If set, returns how much of `data` is ready, as while a GPU writes it. It must not block.
  std::function<std::size_t()> bytes_ready;
};

// The part of a message that has arrived so far.
struct Arrival {
  Buffer payload;
  std::size_t length = 0;
};

struct Receive : Operation {
  std::optional<Descriptor> expected;  // Another dtype or shape fails and leaves the message.
  std::byte* out = nullptr;            // Where to write it. Needs `expected`.
  bool host_only = false;              // A GPU tensor fails, and leaves the message.
  std::shared_ptr<Claim> claim;        // Shared with receives on other channels.

  // Its place among the receives that were pending together with one tag. A receive that replaces a
  // withdrawn one is given that one's place.
  struct Place {
    std::uint64_t number = 0;
    std::shared_ptr<std::uint64_t> last_served;  // The highest number among them with a message.
  } place;

  Descriptor descriptor;           // The message's. Also set on a mismatch.
  bool is_unfit = false;           // It failed because it does not accept the message.
  Arrival arrival;                 // Its payload is empty if the bytes went to `out`.
  std::shared_ptr<void> progress;  // What an earlier receive gave back with the message.

  const Descriptor* known_tensor() const override {
    if (under_way) return &descriptor;
    return expected ? &*expected : nullptr;
  }

  bool accepts(const Descriptor& message) const {
    if (host_only && message.placement != Placement::kHost) return false;
    return !expected || expected->same_tensor_type(message);
  }
};

}  // namespace shm_tensor
