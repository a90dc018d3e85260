#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "device/async_deleter.h"
#include "device/gpu.h"

namespace shm_tensor::cuda {

// The receiver's mapping of the sender's device pool.
//
// Tensors are always copied out of it. That costs microseconds, and gives an ordinary tensor, which
// outlives the peer and obeys record_stream().
class PeerPool {
 public:
  // Opens the pool, and queues a read of its pattern. Throws if either fails.
  PeerPool(const GpuPtr& gpu, const DeviceOffer& offer, DeviceAnswer& answer,
           AsyncDeleter& imports);

  // Checks the test pattern, or returns false if its read has not finished. works() has the result.
  bool check_pattern();
  bool works() const { return works_; }

  bool is_written(std::uint64_t slot) const { return imports_->written[slot].reached(); }
  // Queues the copy of a block to `to` on `stream`, after the peer's write of it.
  void copy_out(const Ticket& ticket, Pointer to, std::size_t size, bool verify, Stream stream);
  bool await_copy(const Ticket& ticket, const Deadline& deadline) const;
  // Whether our checksum equals the sender's. Call it after await_copy().
  bool checksums_agree(const Ticket& ticket) const;

  void on_peer_death() const;
  bool is_read() const { return all_reached(*read_); }
  // Closes the peer's pool and events once the queued copies are done. Nothing may be copied after.
  void close_imports() { imports_.reset(); }

 private:
  using Events = std::shared_ptr<const std::vector<Event>>;

  struct Imports {
    Imports(const GpuPtr& gpu, const DeviceOffer& offer, Events copies);
    ~Imports();

    DeviceMemory memory;
    std::vector<Event> written;
    Events read;
  };

  std::byte* host_sums(const Ticket& ticket) const;

  GpuPtr gpu_;
  std::uint64_t pool_bytes_;
  DeviceMemory sums_;
  Buffer host_sums_;  // Two checksums for each slot: ours and the peer's.
  Events read_;
  std::shared_ptr<Imports> imports_;
  std::atomic<bool> works_{false};
};

}  // namespace shm_tensor::cuda
