#pragma once

#include <vector>

#include "device/gpu.h"

namespace shm_tensor::cuda {

// The receiver's mapping of the sender's device pool. Tensors are always copied out of it: that
// costs microseconds, and the result is then an ordinary tensor that outlives the peer and obeys
// record_stream().
class PeerPool {
 public:
  // Opens the pool and reads its pattern. Throws if either fails.
  PeerPool(const GpuPtr& gpu, const DeviceOffer& offer, DeviceAnswer& answer);

  // Queues the copy on `stream`, after the peer's work on the block.
  void copy_out(const Ticket& ticket, Pointer to, std::size_t size, bool verify, Stream stream);
  bool await_copy(const Ticket& ticket, const Deadline& deadline) const;
  // After await_copy().
  bool checksums_agree(const Ticket& ticket) const;

  void on_peer_death() const { release_waiters(*gpu_, written_); }
  // Waits for the queued copies. False at the deadline.
  bool drain(const Deadline& deadline) const { return await_all(read_, deadline); }

 private:
  GpuPtr gpu_;
  std::uint64_t pool_bytes_;
  DeviceMemory memory_;
  DeviceMemory sums_;
  std::vector<Event> written_;  // The peer's.
  std::vector<Event> read_;
};

}  // namespace shm_tensor::cuda
