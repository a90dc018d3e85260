#pragma once

#include <c10/core/Stream.h>

#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "device/device_link.h"
#include "endpoint/tensors.h"

// Torch's GPUs, streams and allocator, for the CUDA path. None of it needs a CUDA header.
namespace shm_tensor {

// Whether this thread's current stream is being captured into a graph. It never starts CUDA.
bool is_capturing();
void refuse_capture();

inline cuda::Pointer device_address(const at::Tensor& tensor) {
  return reinterpret_cast<std::uintptr_t>(tensor.const_data_ptr());
}

// Keeps torch's allocator from reusing the storage before the current stream is done with it.
void record_use(const at::Tensor& tensor);

// The stream on which a transfer was started. wait() may be called on another.
class StartingStream {
 public:
  StartingStream() = default;
  explicit StartingStream(at::Device device);

  bool is_cuda() const { return stream_.has_value(); }
  void make_current_stream_follow() const;

 private:
  std::optional<c10::Stream> stream_;
};

// One GPU, as both torch and the driver know it. Thread-safe.
class TorchGpu {
 public:
  explicit TorchGpu(at::Device which);

  cuda::Stream current_stream() const;
  cuda::Stream handle_of(c10::Stream stream) const;
  // Returns the side stream for the receives that the stream `waiter` waits for, or that nobody
  // waits for yet.
  //
  // Each waiter has its own, so that a late peer holds up only that waiter. The streams come from
  // torch's pool, because its allocator may use them after we are gone.
  c10::Stream side_stream(std::optional<cuda::Stream> waiter) const;

  const at::Device device;
  const cuda::GpuPtr gpu;

 protected:
  mutable std::mutex mutex_;

 private:
  mutable std::map<std::optional<cuda::Stream>, c10::Stream> side_streams_;
};

// A channel's state on the first GPU that it is used with. Tensors on other GPUs are copied by way
// of that one. Thread-safe.
class DevicePath : public TorchGpu {
 public:
  DevicePath(std::shared_ptr<Channel> channel, at::Device first)
      : TorchGpu(first), channel_(std::move(channel)) {}

  // Returns the link. The first call opens it, and needs a channel that has connected.
  DeviceLink& link();
  std::shared_ptr<DeviceLink> link_if_open() const;
  // Whether CUDA IPC should work, so that staging deserves a warning. It is set with the link.
  bool expects_ipc() const { return expects_ipc_; }

  const TorchGpu& on(at::Device other);
  // Returns the event that ends the last side copy with this tag. It may be null once that is done.
  std::shared_ptr<cuda::Event> last_copy(std::int64_t tag) const;
  void set_last_copy(std::int64_t tag, std::shared_ptr<cuda::Event> finished);

 private:
  const std::shared_ptr<Channel> channel_;
  std::shared_ptr<DeviceLink> link_;
  bool expects_ipc_ = false;
  std::map<std::int64_t, std::shared_ptr<cuda::Event>> last_copies_;
  std::map<at::DeviceIndex, TorchGpu> others_;
};

}  // namespace shm_tensor
