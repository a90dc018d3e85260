#pragma once

#include <ATen/ops/empty.h>
#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <memory>
#include <optional>

#include "binding/tensors.h"
#include "device/device_link.h"

// What the CUDA path needs from torch. It asks in Python, so that no CUDA header is needed.
// Everything here takes the GIL held.
namespace shm_tensor::binding {

inline at::Device cuda_device(int index) {
  return {at::kCUDA, static_cast<at::DeviceIndex>(index)};
}

// Empty in a process without a GPU.
inline std::optional<at::Device> current_cuda_device() {
  const int index = Callbacks::cuda.attr("current_device")().cast<int>();
  return index < 0 ? std::nullopt : std::optional(cuda_device(index));
}

inline cuda::Pointer device_address(const at::Tensor& tensor) {
  return reinterpret_cast<std::uintptr_t>(tensor.const_data_ptr());
}

inline at::Tensor allocate_tensor(const Descriptor& descriptor, at::Device device) {
  return at::empty(descriptor.shape, at::TensorOptions(dtype_of(descriptor)).device(device));
}

// Keeps torch's allocator from reusing the storage before the current stream is done with it.
inline void record_use(const at::Tensor& tensor) {
  // The cudaMallocAsync allocator asserts on memory that is not its own.
  if (tensor.storage().data_ptr().get_deleter() == drop_buffer) return;
  const c10::impl::VirtualGuardImpl backend(at::kCUDA);
  backend.recordDataPtrOnStream(tensor.storage().data_ptr(), backend.getStream(tensor.device()));
}

// The stream on which a transfer was started. wait() may be called on another.
class StartingStream {
 public:
  StartingStream() = default;
  explicit StartingStream(at::Device device) {
    if (device.is_cuda()) stream_ = c10::impl::VirtualGuardImpl(at::kCUDA).getStream(device);
  }

  const std::optional<c10::Stream>& stream() const { return stream_; }

  void make_current_stream_follow() const {
    if (!stream_) return;
    const c10::Stream current = c10::impl::VirtualGuardImpl(at::kCUDA).getStream(stream_->device());
    if (current == *stream_) return;
    c10::Event event(at::kCUDA);
    event.record(*stream_);
    event.block(current);
  }

 private:
  std::optional<c10::Stream> stream_;
};

// A channel's DeviceLink, on the first GPU that it is used with. Other GPUs' tensors go by that
// one.
struct DevicePath {
  DevicePath(const std::shared_ptr<Channel>& channel, at::Device first, std::string why_no_ipc)
      : device(first),
        raw_stream(py::module_::import("torch._C").attr("_cuda_getCurrentRawStream")) {
    cuda::Kernel kernel;
#ifdef SHM_TENSOR_WITH_CUDA
    kernel = {launch_copy_checksum, Callbacks::cuda.attr("built_for")().cast<std::string>()};
#else
    why_no_ipc = Callbacks::cuda.attr("warn_of_missing_cuda_code")().cast<std::string>();
#endif
    link = DeviceLink::open(
        channel, std::make_shared<cuda::Gpu>(cuda::load_driver(), device.index(), kernel),
        why_no_ipc);
  }

  cuda::Stream current_stream() const {
    return static_cast<cuda::Stream>(PyLong_AsVoidPtr(raw_stream(int{device.index()}).ptr()));
  }

  at::Device device;
  py::object raw_stream;
  std::shared_ptr<DeviceLink> link;
};

}  // namespace shm_tensor::binding
