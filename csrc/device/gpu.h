#pragma once

#include <memory>
#include <string>
#include <vector>

#include "driver/cuda.h"
#include "kernels/copy_checksum.h"
#include "os/deadline.h"
#include "os/fd.h"

namespace shm_tensor::cuda {

struct Kernel {
  CopyChecksum launch = nullptr;
  std::string built_for;  // The architectures and the rebuild command, for a GPU that is not one.
};

// One GPU's primary context, which torch uses too, and a stream of our own that waits for nothing.
class Gpu {
 public:
  // Makes the context current on this thread, whichever device torch has selected there.
  class Use {
   public:
    explicit Use(const Gpu& gpu) : gpu_(gpu) { gpu.driver.cuCtxPushCurrent_v2(gpu.context_); }
    Use(const Use&) = delete;
    Use& operator=(const Use&) = delete;
    ~Use() {
      Context popped = nullptr;
      gpu_.driver.cuCtxPopCurrent_v2(&popped);
    }

   private:
    const Gpu& gpu_;
  };

  Gpu(const Driver& table, int ordinal, Kernel kernel);
  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;
  ~Gpu();

  void check(Result result, const char* action) const;
  // CUDA does not survive a fork, so a child must not even clean up.
  bool in_forked_child() const { return fork_guard_.in_child(); }

  GpuUuid uuid() const;
  // False only if that GPU is visible here and known to be out of reach. Ordinals differ between
  // ranks with different CUDA_VISIBLE_DEVICES, so only the UUID identifies it.
  bool may_reach(const GpuUuid& other) const;

  Stream own_stream() const { return stream_; }
  // Copies at once. Nothing else may be writing the memory.
  void read(void* to, Pointer from, std::size_t size) const;
  void write(Pointer to, const void* from, std::size_t size) const;
  // Queues a copy unless `to` is 0, and a checksum into `sum` unless that is 0.
  void copy(Pointer to, Pointer from, std::size_t size, Pointer sum, Stream stream) const;

  const Driver& driver;

 private:
  int device_ = 0;
  Context context_ = nullptr;
  Stream stream_ = nullptr;
  Kernel kernel_;
  ForkGuard fork_guard_;
};

using GpuPtr = std::shared_ptr<const Gpu>;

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
  void make_wait(Stream stream) const;
  bool reached() const;
  // Polls, because cuEventSynchronize has no deadline. False if the deadline comes first.
  bool await(const Deadline& deadline) const;

 private:
  GpuPtr gpu_;
  EventHandle handle_ = nullptr;
};

// One event for each slot of a device pool.
std::vector<Event> make_slot_events(const GpuPtr& gpu, SlotHandles& shared);
std::vector<Event> open_slot_events(const GpuPtr& gpu, const SlotHandles& peers);
bool await_all(const std::vector<Event>& events, const Deadline& deadline);
// Records, in a dead peer's place, the events that it never reached. That frees whoever waits on
// them if an IPC event is a counter in shared memory, which CUDA does not promise.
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
