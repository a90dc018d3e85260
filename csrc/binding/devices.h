#pragma once

#include <ATen/ops/empty.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <map>
#include <memory>
#include <optional>

#include "binding/tensors.h"
#include "device/device_link.h"

// Torch's GPUs, streams and allocator, for the CUDA path. What needs CUDA is asked through Python,
// so that no CUDA header is needed. Everything here needs the GIL.
namespace shm_tensor::binding {

inline at::Device cuda_device(int index) {
  return {at::kCUDA, static_cast<at::DeviceIndex>(index)};
}

inline bool is_capturing() { return Callbacks::is_capturing().ptr() == Py_True; }

inline void refuse_capture() { Callbacks::cuda.attr("refuse_capture")(); }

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

  bool is_cuda() const { return stream_.has_value(); }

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

// One GPU, as both torch and the driver know it.
class TorchGpu {
 public:
  explicit TorchGpu(at::Device which)
      : device(which),
        gpu(std::make_shared<cuda::Gpu>(cuda::load_driver(), device.index(), built_kernel(),
                                        [] {
                                          const WithGil gil;
                                          Callbacks::cuda.attr("empty_cache")();
                                        })),
        raw_stream_(py::module_::import("torch._C").attr("_cuda_getCurrentRawStream")) {}

  cuda::Stream current_stream() const {
    return static_cast<cuda::Stream>(PyLong_AsVoidPtr(raw_stream_(int{device.index()}).ptr()));
  }

  // Returns the side stream for the receives that the stream `waiter` waits for, or that nobody
  // waits for yet.
  //
  // Each waiter has its own, so that a late peer holds up only that waiter. The streams come from
  // torch's pool, because its allocator may use them after we are gone.
  c10::Stream side_stream(std::optional<cuda::Stream> waiter) const {
    if (const auto found = side_streams_.find(waiter); found != side_streams_.end()) {
      return found->second;
    }
    const cuda::Gpu::Use use(*gpu);
    const c10::Stream made =
        c10::impl::VirtualGuardImpl(at::kCUDA).getStreamFromGlobalPool(device, true);
    return side_streams_.emplace(waiter, made).first->second;
  }

  cuda::Stream handle_of(c10::Stream stream) const {
    const c10::StreamGuard selected(stream);
    return current_stream();
  }

  const at::Device device;
  const cuda::GpuPtr gpu;

 private:
  static cuda::Kernel built_kernel() {
#ifdef SHM_TENSOR_WITH_CUDA
    return {launch_copy_checksum, Callbacks::cuda.attr("built_for")().cast<std::string>()};
#else
    return {};
#endif
  }

  py::object raw_stream_;
  mutable std::map<std::optional<cuda::Stream>, c10::Stream> side_streams_;
};

// A channel's DeviceLink, on the first GPU that the channel is used with. Tensors on other GPUs are
// copied by way of that GPU.
class DevicePath : public TorchGpu {
 public:
  DevicePath(const std::shared_ptr<Channel>& channel, at::Device first, bool is_local)
      : TorchGpu(first) {
    std::string why_no_ipc = is_local ? "" : "CUDA IPC needs the shm transport";
#ifndef SHM_TENSOR_WITH_CUDA
    if (is_local && channel->options().verify) {
      why_no_ipc = Callbacks::cuda.attr("why_no_checksum_kernel")().cast<std::string>();
    }
#endif
    link = without_gil([&] { return DeviceLink::open(channel, gpu, why_no_ipc); });
  }

  const TorchGpu& on(at::Device other) {
    if (other == device) return *this;
    auto found = others_.find(other.index());
    if (found == others_.end()) {
      auto made = std::make_unique<TorchGpu>(other);  // Other threads may run meanwhile.
      found = others_.try_emplace(other.index(), std::move(made)).first;
    }
    return *found->second;
  }

  // Returns the event that ends the last side copy with this tag. It may be null once that is done.
  std::shared_ptr<cuda::Event> last_copy(std::int64_t tag) const {
    const auto found = last_copies_.find(tag);
    return found == last_copies_.end() ? nullptr : found->second;
  }

  void set_last_copy(std::int64_t tag, std::shared_ptr<cuda::Event> finished) {
    constexpr std::size_t kTagsKept = 64;
    last_copies_[tag] = std::move(finished);
    if (last_copies_.size() % kTagsKept != 0) return;
    for (auto each = last_copies_.begin(); each != last_copies_.end();) {
      each = each->second->reached() ? last_copies_.erase(each) : std::next(each);
    }
  }

  std::shared_ptr<DeviceLink> link;

 private:
  std::map<std::int64_t, std::shared_ptr<cuda::Event>> last_copies_;
  std::map<at::DeviceIndex, std::unique_ptr<TorchGpu>> others_;
};

}  // namespace shm_tensor::binding
