#pragma once

#include <optional>

#include "binding/destination.h"
#include "binding/endpoint.h"

namespace shm_tensor::binding {

// Turns a message's bytes or ticket into a tensor, on the current stream. The GIL guards it.
class Unpacker {
 public:
  bool is_worth_uploading(const Arrival& arrival) const {
    constexpr std::size_t kWorthwhile = 2 << 20;
    return arrival.length >= delivery_.queued + kWorthwhile;
  }

  // Queues the upload of the part of a staged message that has arrived.
  void upload(Endpoint& endpoint, const Destination& out, const Descriptor& message,
              const Arrival& arrival) {
    const DevicePath* const gpu = prepare(endpoint, out, message);
    if (gpu == nullptr) return;
    const cuda::Stream stream = gpu->current_stream();
    const WithoutGil unlocked;
    gpu->link->upload(delivery_, arrival, device_address(tensor_), stream);
  }

  // Returns the message's values, or an undefined tensor if they are already in `out`. It may be
  // retried after a timeout.
  at::Tensor take(Endpoint& endpoint, const Destination& out, Receive& receive,
                  const Deadline& deadline) {
    const Descriptor& message = receive.descriptor;
    if (const DevicePath* const gpu = prepare(endpoint, out, message)) {
      const cuda::Stream stream = gpu->current_stream();
      const WithoutGil unlocked;
      gpu->link->deliver(receive, delivery_, device_address(tensor_), stream, deadline);
      // Wait here, because torch's copy to the CPU would wait with no deadline.
      if (out && out.device().is_cpu()) gpu->link->await(receive, stream, deadline);
      if (is_out_) return {};
      return out ? tensor_ : tensor_.to(*destination_);
    }
    if (message.placement == Placement::kDeviceTicket) {
      throw_malformed("the peer sent a GPU ticket to a rank without a GPU");
    }
    if (!receive.arrival.payload) return out.left_behind(message);
    return wrap(std::move(receive.arrival.payload), out.view(message));
  }

 private:
  // Sets `tensor_` to the GPU tensor that first gets the values, which is `out` if possible.
  // Returns the channel's GPU, or null if the values stay on the CPU.
  const DevicePath* prepare(Endpoint& endpoint, const Destination& out, const Descriptor& message) {
    const bool out_on_gpu = out && out.device().is_cuda();
    if (!out_on_gpu && message.placement == Placement::kHost) return nullptr;
    if (out && !out_on_gpu && message.placement == Placement::kDeviceStaged) return nullptr;
    destination_ = out_on_gpu ? out.device() : endpoint.receiving_device();
    if (!destination_) return nullptr;
    const DevicePath& gpu = endpoint.device_path(*destination_);
    // An earlier try may have queued a part on another stream.
    std::exchange(stream_, StartingStream(gpu.device)).make_current_stream_follow();
    const Descriptor descriptor = out.view(message);
    const at::Tensor part = out_on_gpu ? out.part_for(message) : at::Tensor();
    is_out_ = out_on_gpu && part.device() == gpu.device && is_plain(part);
    if (is_out_) {
      tensor_ = part;
      record_use(part);
    } else if (!tensor_.defined() || !describe(tensor_).same_tensor_type(descriptor)) {
      tensor_ = allocate_tensor(descriptor, gpu.device);
    }
    return &gpu;
  }

  std::optional<at::Device> destination_;
  StartingStream stream_;
  at::Tensor tensor_;
  bool is_out_ = false;
  DeviceLink::Delivery delivery_;
};

}  // namespace shm_tensor::binding
