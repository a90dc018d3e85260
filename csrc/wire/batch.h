#pragma once

#include <cstddef>
#include <vector>

#include "wire/frame.h"

namespace shm_tensor {

// Frames that the relay sends as one message.
//
// Small payloads are packed into that message, behind the last frame. Larger ones follow as
// messages of their own.
struct Batch {
  static constexpr std::uint32_t kMaxFrames = 32;
  static constexpr std::size_t kMaxPackedBytes = 64 << 10;

  std::uint32_t count = 0;
  std::uint32_t is_last = 0;
  std::uint64_t receives_posted = 0;  // How many batch receives the sender has posted so far.
  Frame frames[kMaxFrames];
  std::byte spare[kMaxPackedBytes];

  void validate() const {
    if (count > kMaxFrames) throw_malformed("too many frames in a batch");
  }

  std::size_t packed_offset() const { return offsetof(Batch, frames) + count * sizeof(Frame); }

  // Returns the frames' payloads in order, with adjacent ones merged. Throws unless each lies in
  // the first `limit` bytes.
  std::vector<Extent> payloads(std::uint64_t limit) const {
    std::vector<Extent> joined;
    for (std::uint32_t i = 0; i < count; ++i) {
      const Extent payload = frames[i].payload();
      if (payload.length == 0) continue;
      if (!payload.within(0, limit)) throw_malformed("a payload outside the pool");
      if (!joined.empty() && joined.back().offset + joined.back().length == payload.offset) {
        joined.back().length += payload.length;
      } else {
        joined.push_back(payload);
      }
    }
    return joined;
  }

  static bool are_packed(const std::vector<Extent>& payloads) {
    std::uint64_t total = 0;
    for (const Extent& payload : payloads) total += payload.length;
    return total <= kMaxPackedBytes;
  }
};

}  // namespace shm_tensor
