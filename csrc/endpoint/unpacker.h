#pragma once

#include <optional>

#include "endpoint/destination.h"
#include "endpoint/endpoint.h"

namespace shm_tensor {

// Turns a message's bytes or ticket into a tensor, on the current stream.
//
// Wherever it may have to wait for a GPU, it works in a tensor of its own. So after a timeout
// nothing writes to `out`, and a copy of the unpacker can carry on for another receive.
class Unpacker {
 public:
  bool is_worth_uploading(const Arrival& arrival) const {
    constexpr std::size_t kWorthwhile = 2 << 20;
    return arrival.length >= delivery_.queued + kWorthwhile;
  }
  bool writes_to_out() const { return is_out_; }

  // Queues the upload of the part of a staged message that has arrived.
  void upload(Endpoint& endpoint, const Destination& out, const Descriptor& message,
              const Arrival& arrival) {
    DevicePath* const gpu = prepare(endpoint, out, message);
    if (gpu != nullptr)
      gpu->link().upload(delivery_, arrival, device_address(tensor_), gpu->current_stream());
  }

  // Returns the message's values, or an undefined tensor if they are already in `out`. It may be
  // retried after a timeout.
  at::Tensor take(Endpoint& endpoint, const Destination& out, const Receive& receive,
                  const Deadline& deadline) {
    const Descriptor& message = receive.descriptor;
    if (DevicePath* const gpu = prepare(endpoint, out, message)) {
      cuda::Stream stream = gpu->current_stream();
      gpu->link().deliver(receive, delivery_, device_address(tensor_), stream, deadline);
      // Wait here, because torch's copy to the CPU would wait with no deadline.
      if (out && out.device().is_cpu()) gpu->link().await(receive, stream, deadline);
      if (is_out_) return {};
      return out ? tensor_ : tensor_.to(*destination_);
    }
    if (message.placement == Placement::kDeviceTicket) {
      throw_malformed("the peer sent a GPU ticket to a rank without a GPU");
    }
    return receive.arrival.payload ? wrap(receive.arrival.payload, message)
                                   : out.left_behind(message);
  }

 private:
  // Sets `tensor_` to the GPU tensor that first gets the values, which is `out` if possible.
  // Returns the channel's GPU, or null if the values stay on the CPU.
  DevicePath* prepare(Endpoint& endpoint, const Destination& out, const Descriptor& message) {
    const bool out_on_gpu = out && out.device().is_cuda();
    if (!out_on_gpu && message.placement == Placement::kHost) return nullptr;
    if (out && !out_on_gpu && message.placement == Placement::kDeviceStaged) return nullptr;
    DevicePath* gpu = endpoint.device_path();
    if (!out || gpu == nullptr) {
      destination_ = out_on_gpu ? out.device() : endpoint.receiving_device();
      if (!destination_) return nullptr;
      gpu = &endpoint.device_path(*destination_);
    }
    // An earlier try may have queued a part on another stream.
    std::exchange(stream_, StartingStream(gpu->device)).make_current_stream_follow();
    const bool has_own =
        tensor_.defined() && !is_out_ && describe(tensor_).same_tensor_type(message);
    const bool may_wait =
        message.placement == Placement::kDeviceTicket && endpoint.channel->verifies();
    is_out_ =
        out && out.device() == gpu->device && is_plain(out.checked()) && !has_own && !may_wait;
    if (!has_own) tensor_ = is_out_ ? out.checked() : allocate_tensor(message, gpu->device);
    record_use(tensor_);
    return gpu;
  }

  std::optional<at::Device> destination_;
  StartingStream stream_;
  at::Tensor tensor_;
  bool is_out_ = false;
  DeviceLink::Delivery delivery_;
};

}  // namespace shm_tensor
