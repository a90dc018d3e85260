#pragma once

#include <vector>

#include "wire/frame.h"

namespace shm_tensor {

// Frames that cross a message-based carrier together. Their payloads follow as further messages.
struct Batch {
  static constexpr std::uint32_t kMaxFrames = 32;

  std::uint32_t count = 0;
  std::uint32_t is_last = 0;
  Frame frames[kMaxFrames];

  void validate() const {
    if (count > kMaxFrames) throw_malformed("too many frames in a batch");
  }

  // In order, with neighbours joined. Each lies in the first `limit` bytes.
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
};

}  // namespace shm_tensor
