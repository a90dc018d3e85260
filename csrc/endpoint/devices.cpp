#include "endpoint/devices.h"

#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "device/peer_access.h"
#include "endpoint/interpreter.h"
#include "os/library.h"

namespace shm_tensor {
namespace {

c10::impl::VirtualGuardImpl torch_cuda() { return c10::impl::VirtualGuardImpl(at::kCUDA); }

// Returns the driver's handle of torch's current stream. The device -1 is the current one.
cuda::Stream current_handle(int device) {
  static const auto get = [] {
    std::int32_t (*function)(std::int32_t, cuda::Stream*) = nullptr;
    Library("libtorch_cuda.so", "").bind(function, "aoti_torch_get_current_cuda_stream");
    return function;
  }();
  cuda::Stream stream = nullptr;
  if (get(device, &stream) != 0) throw Error(Fault::kOther, "torch has no current CUDA stream");
  return stream;
}

cuda::Kernel built_kernel() {
#ifdef SHM_TENSOR_WITH_CUDA
  static const cuda::Kernel kernel{launch_copy_checksum, interpreter::built_for()};
  return kernel;
#else
  return {};
#endif
}

}  // namespace

bool is_capturing() {
  static const cuda::Driver* const driver = []() -> const cuda::Driver* {
    try {
      return c10::impl::hasDeviceGuardImpl(at::kCUDA) ? &cuda::load_driver() : nullptr;
    } catch (const Error&) {
      return nullptr;
    }
  }();
  // A thread that captures has a context, and uses another stream than the default one.
  cuda::Context context = nullptr;
  if (driver == nullptr || driver->cuCtxGetCurrent(&context) != cuda::kSuccess ||
      context == nullptr)
    return false;
  cuda::Stream stream = current_handle(-1);
  int status = 0;
  return stream != nullptr && driver->cuStreamIsCapturing(stream, &status) == cuda::kSuccess &&
         status != 0;
}

void refuse_capture() {
  if (!is_capturing()) return;
  throw Error(
      Fault::kOther,
      "CUDA tensors cannot be sent or received during CUDA graph capture, because a replay "
      "would not repeat the transfer. Nothing has been sent or taken",
      "Capture only the work between transfers. In Megatron, do not graph the full iteration");
}

void record_use(const at::Tensor& tensor) {
  // The cudaMallocAsync allocator asserts on memory that is not its own.
  if (is_wrapped(tensor)) return;
  torch_cuda().recordDataPtrOnStream(tensor.storage().data_ptr(),
                                     torch_cuda().getStream(tensor.device()));
}

StartingStream::StartingStream(at::Device device) {
  if (device.is_cuda()) stream_ = torch_cuda().getStream(device);
}

void StartingStream::make_current_stream_follow() const {
  if (!stream_) return;
  const c10::Stream current = torch_cuda().getStream(stream_->device());
  if (current == *stream_) return;
  c10::Event event(at::kCUDA);
  event.record(*stream_);
  event.block(current);
}

TorchGpu::TorchGpu(at::Device which)
    : device(which),
      gpu(std::make_shared<cuda::Gpu>(cuda::load_driver(), device.index(), built_kernel(),
                                      interpreter::empty_cache)) {}

cuda::Stream TorchGpu::current_stream() const { return current_handle(device.index()); }

cuda::Stream TorchGpu::handle_of(c10::Stream stream) const {
  const c10::StreamGuard selected(stream);
  return current_stream();
}

c10::Stream TorchGpu::side_stream(std::optional<cuda::Stream> waiter) const {
  const std::lock_guard lock(mutex_);
  if (const auto found = side_streams_.find(waiter); found != side_streams_.end())
    return found->second;
  const cuda::Gpu::Use use(*gpu);
  return side_streams_.emplace(waiter, torch_cuda().getStreamFromGlobalPool(device, true))
      .first->second;
}

DeviceLink& DevicePath::link() {
  if (const auto open = link_if_open()) return *open;
  // Only the shm transport between two processes has a lifeline.
  std::string why_no_ipc =
      channel_->lifeline() ? cuda::why_no_peer_access() : "CUDA IPC needs the shm transport";
  const bool expects_ipc = why_no_ipc.empty();
  if (expects_ipc && channel_->verifies() && built_kernel().launch == nullptr) {
    why_no_ipc = interpreter::why_no_checksum_kernel();
  }
  const std::lock_guard lock(mutex_);
  if (!link_) {
    expects_ipc_ = expects_ipc;
    link_ = DeviceLink::open(channel_, gpu, why_no_ipc);
  }
  return *link_;
}

std::shared_ptr<DeviceLink> DevicePath::link_if_open() const {
  const std::lock_guard lock(mutex_);
  return link_;
}

const TorchGpu& DevicePath::on(at::Device other) {
  if (other == device) return *this;
  const std::lock_guard lock(mutex_);
  return others_.try_emplace(other.index(), other).first->second;
}

std::shared_ptr<cuda::Event> DevicePath::last_copy(std::int64_t tag) const {
  const std::lock_guard lock(mutex_);
  const auto found = last_copies_.find(tag);
  return found == last_copies_.end() ? nullptr : found->second;
}

void DevicePath::set_last_copy(std::int64_t tag, std::shared_ptr<cuda::Event> finished) {
  constexpr std::size_t kTagsKept = 64;
  const std::lock_guard lock(mutex_);
  last_copies_[tag] = std::move(finished);
  if (last_copies_.size() % kTagsKept != 0) return;
  for (auto each = last_copies_.begin(); each != last_copies_.end();) {
    each = each->second->reached() ? last_copies_.erase(each) : std::next(each);
  }
}

}  // namespace shm_tensor
