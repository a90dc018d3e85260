#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "driver/cuda.h"
#include "kernels/copy_checksum.h"
#include "os/deadline.h"
#include "os/fd.h"
#include "os/region.h"

namespace shm_tensor::cuda {

struct Kernel {
  CopyChecksum launch = nullptr;
  std::string built_for;  // The architectures and the rebuild command, for an error message.
};

// One GPU's primary context, which torch uses too, and two streams of our own.
//
// Nothing here waits for the GPU, apart from freeing memory. Streams may share one hardware queue,
// so even a copy on our own stream can sit behind the caller's collective.
class Gpu {
 public:
  // Makes the context current for a scope, whichever device torch has selected on this thread. It
  // also relaxes the capture mode, so that our calls do not break another thread's graph capture.
  class Use {
   public:
    explicit Use(const Gpu& gpu) : gpu_(gpu) {
      gpu.driver.cuCtxPushCurrent_v2(gpu.context_);
      gpu.driver.cuThreadExchangeStreamCaptureMode(&capture_mode_);
    }
    Use(const Use&) = delete;
    Use& operator=(const Use&) = delete;
    ~Use() {
      gpu_.driver.cuThreadExchangeStreamCaptureMode(&capture_mode_);
      Context popped = nullptr;
      gpu_.driver.cuCtxPopCurrent_v2(&popped);
    }

   private:
    const Gpu& gpu_;
    int capture_mode_ = kCaptureModeRelaxed;
  };

  // `empty_cache` makes torch give unused memory back.
  Gpu(const Driver& table, int ordinal, Kernel kernel, std::function<void()> empty_cache);
  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;
  ~Gpu();

  void check(Result result, const char* action) const;
  // Whether this is a forked child. CUDA does not survive a fork, so it must not even clean up.
  bool in_forked_child() const { return fork_guard_.in_child(); }

  GpuUuid uuid() const;
  // Whether peer access to another GPU may work: false only if it is visible here and known to be
  // unreachable. It takes a UUID, since ordinals depend on each rank's CUDA_VISIBLE_DEVICES.
  bool may_reach(const GpuUuid& other) const;

  // Returns a stream that is never made to wait for another stream.
  Stream control_stream() const { return control_stream_; }
  Stream download_stream() const { return download_stream_; }
  bool is_capturing(Stream stream) const;

  Pointer allocate(std::size_t size) const;
  // These queue a copy. The host memory must be pinned, or they would wait for the stream.
  void download(std::byte* to, Pointer from, std::size_t size, Stream stream) const;
  void upload(Pointer to, const std::byte* from, std::size_t size, Stream stream) const;
  // Queues a copy unless `to` is 0, and a checksum into `sum` unless that is 0.
  void copy(Pointer to, Pointer from, std::size_t size, Pointer sum, Stream stream) const;

  const Driver& driver;

 private:
  int device_ = 0;
  Context context_ = nullptr;
  Stream control_stream_ = nullptr;
  Stream download_stream_ = nullptr;
  Kernel kernel_;
  std::function<void()> empty_cache_;
  ForkGuard fork_guard_;
};

using GpuPtr = std::shared_ptr<const Gpu>;

Buffer allocate_pinned(const GpuPtr& gpu, std::size_t size);
std::string pci_address(const Driver& driver, int ordinal);

class Event {
 public:
  Event(GpuPtr gpu, bool shareable);
  Event(GpuPtr gpu, const IpcHandle& peers);
  Event(Event&& other) noexcept;
  Event& operator=(Event&&) = delete;
  ~Event();

  IpcHandle share() const;
  void record(Stream stream) const;
  void make_wait(Stream stream) const { make_wait(*gpu_, stream); }
  void make_wait(const Gpu& its_gpu, Stream stream) const;
  bool reached() const;
  // Waits by polling, because cuEventSynchronize has no deadline. Returns false at the deadline.
  bool await(const Deadline& deadline) const;

 private:
  GpuPtr gpu_;
  EventHandle handle_ = nullptr;
};

// Create, or import from the peer, one event for each slot of a device pool.
std::vector<Event> make_slot_events(const GpuPtr& gpu, SlotHandles& shared);
std::vector<Event> open_slot_events(const GpuPtr& gpu, const SlotHandles& peers);
bool all_reached(const std::vector<Event>& events);
// Records the events that a dead peer never reached, to free the streams that wait for them.
//
// This works only if an IPC event is a counter in shared memory, which CUDA does not promise, and
// if the control stream has a hardware queue of its own.
void release_waiters(const Gpu& gpu, const std::vector<Event>& peers);

class DeviceMemory {
 public:
  DeviceMemory(GpuPtr gpu, std::size_t size);
  DeviceMemory(GpuPtr gpu, const IpcHandle& peers);
  DeviceMemory(const DeviceMemory&) = delete;
  DeviceMemory& operator=(const DeviceMemory&) = delete;
  ~DeviceMemory();

  Pointer at(std::uint64_t offset) const { return base_ + offset; }
  IpcHandle share() const;

 private:
  GpuPtr gpu_;
  Pointer base_ = 0;
  bool imported_;
};

}  // namespace shm_tensor::cuda
