#pragma once

#include <deque>
#include <utility>
#include <vector>

#include "device/gpu.h"
#include "transport/transport.h"

namespace shm_tensor::cuda {

// Pins a channel's host pools, so that the GPU copies straight into and out of the memory that the
// transport moves, and keeps received bytes alive until the GPU has read them.
class Staging {
 public:
  Staging(GpuPtr gpu, const std::pair<Pool, Pool>& pools) : gpu_(std::move(gpu)) {
    const Gpu::Use use(*gpu_);
    for (const Pool& pool : {pools.first, pools.second}) {
      // A second mapping. Were received CPU tensors pinned, .to(non_blocking=True) would read them
      // after their block had gone back to the sender.
      const Buffer alias = map_again(pool.bytes, pool.size());
      // Without pinning the copies still work, through the driver's own buffers.
      if (alias && gpu_->driver.cuMemHostRegister_v2(alias.get(), pool.size(),
                                                     kHostRegisterPortable) == kSuccess) {
        pinned_.emplace_back(pool, alias);
      }
    }
  }
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;

  ~Staging() {
    if (gpu_->in_forked_child()) return;
    const Gpu::Use use(*gpu_);
    for (const auto& [pool, alias] : pinned_) gpu_->driver.cuMemHostUnregister(alias.get());
  }

  // Where the GPU should see these host bytes.
  std::byte* pinned(std::byte* bytes) const {
    for (const auto& [pool, alias] : pinned_) {
      const std::uintptr_t offset = reinterpret_cast<std::uintptr_t>(bytes) -
                                    reinterpret_cast<std::uintptr_t>(pool.bytes.get());
      if (offset < pool.size()) return alias.get() + offset;
    }
    return bytes;
  }

  void upload(Pointer to, const Buffer& from, std::size_t size, Stream stream) {
    Event copied(gpu_, false);
    const Gpu::Use use(*gpu_);
    gpu_->check(gpu_->driver.cuMemcpyHtoDAsync_v2(to, pinned(from.get()), size, stream),
                "copy to the GPU");
    copied.record(stream);
    uploads_.emplace_back(std::move(copied), from);
  }

  // Lets go of what has been read. Returns whether that is everything.
  bool release_uploaded(const Deadline& deadline) {
    while (!uploads_.empty() && uploads_.front().first.await(deadline)) uploads_.pop_front();
    return uploads_.empty();
  }

 private:
  GpuPtr gpu_;
  std::vector<std::pair<Pool, Buffer>> pinned_;
  std::deque<std::pair<Event, Buffer>> uploads_;
};

}  // namespace shm_tensor::cuda
