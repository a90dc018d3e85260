#pragma once

#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "channel/operation.h"
#include "device/gpu.h"
#include "transport/transport.h"

namespace shm_tensor::cuda {

// Queues copies between the GPU and pinned host memory, and keeps that memory until they are done.
//
// It pins a channel's host pools, so that the GPU copies straight into and out of what the
// transport moves. Bytes that are elsewhere go through spare buffers, which are reused.
class Staging : public std::enable_shared_from_this<Staging> {
 public:
  Staging(GpuPtr gpu, const std::pair<Pool, Pool>& pools);
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;
  ~Staging();

  // Queues a download of `from` after `produced`, and makes `send` carry the result. It goes into
  // `block` if that is pinned pool memory, and otherwise into a spare buffer. `block` may be null.
  void download(Send& send, Buffer block, Pointer from, const Event& produced);
  void upload(Pointer to, Buffer from, std::size_t size, Stream stream);
  // Releases the buffers whose copies have finished. Returns whether none is left.
  bool release_finished();

 private:
  // Returns the pinned address of these bytes of a pool, or null if they have none.
  std::byte* pinned(const std::byte* bytes) const;
  Buffer take_spare(std::size_t size);

  GpuPtr gpu_;
  std::vector<std::pair<Pool, Buffer>> aliases_;
  std::mutex spares_mutex_;
  std::multimap<std::size_t, Buffer> spares_;
  std::deque<std::pair<std::shared_ptr<const Event>, Buffer>> in_use_;
};

}  // namespace shm_tensor::cuda
