#pragma once

#include <memory>

#include "binding/pin.h"
#include "binding/tensors.h"
#include "channel/operation.h"

namespace shm_tensor::binding {

// The `out` of a receive. It holds the storage, whatever happens to the caller's tensor meanwhile.
class Destination {
 public:
  Destination() = default;

  // Makes `receive` expect this tensor, and write straight into it if it can.
  Destination(const at::Tensor& out, Receive& receive) : as_bytes_(receive.as_bytes) {
    if (as_bytes_) {
      // Gloo's rules: the memory is only bytes, and autograd does not hear of the write.
      if (!out.is_contiguous())
        throw py::value_error("the tensor to receive into must be contiguous");
      tensor_ = bytes_of(out);
    } else {
      if (!out.is_inference()) out.unsafeGetTensorImpl()->bump_version();
      tensor_ = out.tensor_data();
    }
    receive.expected = describe(tensor_);
    if (!tensor_.is_cpu() || !is_plain(tensor_)) return;
    receive.out = written_ = static_cast<std::byte*>(tensor_.mutable_data_ptr());
    receive.keepalive = pin_ = std::make_shared<Pin>(tensor_.storage());
  }

  explicit operator bool() const { return tensor_.defined(); }
  at::Device device() const { return tensor_.device(); }

  // Returns the message's descriptor, or that of a flat byte tensor for a receive of bytes.
  Descriptor view(const Descriptor& message) const {
    if (!as_bytes_) return message;
    Descriptor bytes = describe(at::kByte, static_cast<std::int64_t>(message.tensor_bytes()));
    bytes.placement = message.placement;
    return bytes;
  }

  // Returns the part of `out` that the message fills. Throws if the storage has shrunk.
  at::Tensor part_for(const Descriptor& message) const {
    if (!fits_its_storage(tensor_)) {
      throw Error(Fault::kOther, "the storage of `out` shrank while it was being received into",
                  "Wait for the receive first");
    }
    if (!as_bytes_) return tensor_;
    return tensor_.narrow(0, 0, static_cast<std::int64_t>(message.tensor_bytes()));
  }

  // Returns the received values if the storage has moved since they were written into it, as by
  // resize_(). Otherwise returns an undefined tensor.
  at::Tensor left_behind(const Descriptor& message) const {
    if (!pin_ || !pin_->storage_has_moved()) return {};
    return wrap(Buffer(pin_, written_), view(message));
  }

  std::string why_unfit(const Descriptor& message) const {
    if (!as_bytes_)
      return "it is " + type_text(describe(tensor_)) + ", and the message is " + type_text(message);
    return "it holds " + std::to_string(tensor_.nbytes()) + " bytes, and the message, " +
           type_text(message) + ", has " + std::to_string(message.tensor_bytes());
  }

 private:
  static at::Tensor bytes_of(const at::Tensor& out) {
    at::Tensor bytes =
        tensor_over(out.storage(), describe(at::kByte, static_cast<std::int64_t>(out.nbytes())));
    bytes.unsafeGetTensorImpl()->set_storage_offset(out.storage_offset() * out.element_size());
    return bytes;
  }

  at::Tensor tensor_;
  bool as_bytes_ = false;
  std::shared_ptr<Pin> pin_;
  std::byte* written_ = nullptr;
};

}  // namespace shm_tensor::binding
