#pragma once

#include <memory>

#include "binding/devices.h"

namespace shm_tensor::binding {

// The download of a CUDA tensor to the host, for an isend on a channel that is still connecting.
//
// It is queued at once. Queued after the handshake, it could sit behind the caller's next
// collective, which waits for the peer, which waits for this tensor.
class EarlyDownload {
 public:
  explicit EarlyDownload(const at::Tensor& tensor)
      : device(tensor.device()), descriptor_(describe(tensor)) {
    descriptor_.placement = Placement::kDeviceStaged;
    const std::size_t size = descriptor_.tensor_bytes();
    if (size == 0) return;
    const at::Tensor packed = is_plain(tensor) ? tensor : allocate_tensor(descriptor_, device);
    if (!is_plain(tensor)) copy_values(packed, tensor);
    record_use(packed);
    // Use torch's pinned allocator, which caches. Freeing pinned memory waits for the whole GPU.
    host_ = at::empty({static_cast<std::int64_t>(size)},
                      at::TensorOptions(at::kByte).pinned_memory(true))
                .storage();
    const TorchGpu gpu(device);
    copied_ = std::make_shared<cuda::Event>(gpu.gpu, false);
    gpu.gpu->download(bytes(), device_address(packed), size, gpu.current_stream());
    copied_->record(gpu.current_stream());
  }
  EarlyDownload(const EarlyDownload&) = delete;
  EarlyDownload& operator=(const EarlyDownload&) = delete;

  // Leaks the host memory if the copy into it is still queued, as for a withdrawn send.
  ~EarlyDownload() {
    try {
      if (!copied_ || fork_guard_.in_child() || copied_->reached()) return;
      cuda::keep_until_exit(std::make_shared<c10::Storage>(host_));
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a broken context copies nothing more.
    }
  }

  static std::shared_ptr<Send> make_send(const std::shared_ptr<EarlyDownload>& self,
                                         const Subject& subject) {
    auto send = std::make_shared<Send>();
    static_cast<Subject&>(*send) = subject;
    send->descriptor = self->descriptor_;
    if (!self->copied_) return send;
    send->data = self->bytes();
    send->keepalive = self;
    send->bytes_ready = [copied = self->copied_, size = self->host_.nbytes()] {
      return copied->reached() ? size : 0;
    };
    return send;
  }

  const at::Device device;

 private:
  std::byte* bytes() const { return static_cast<std::byte*>(host_.mutable_data()); }

  Descriptor descriptor_;
  c10::Storage host_;
  std::shared_ptr<cuda::Event> copied_;
  ForkGuard fork_guard_;
};

}  // namespace shm_tensor::binding
