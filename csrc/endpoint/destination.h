#pragma once

#include <memory>

#include "channel/operation.h"
#include "endpoint/pin.h"
#include "endpoint/tensors.h"

namespace shm_tensor {

// The `out` of a receive. It holds the storage, whatever happens to the caller's tensor meanwhile.
class Destination {
 public:
  Destination() = default;

  // Makes `receive` expect this tensor, and write straight into it if it can.
  Destination(const at::Tensor& out, Receive& receive) : tensor_(out.tensor_data()) {
    if (!out.is_inference()) out.unsafeGetTensorImpl()->bump_version();
    receive.expected = describe(tensor_);
    if (!tensor_.is_cpu() || !is_plain(tensor_)) return;
    receive.out = written_ = static_cast<std::byte*>(tensor_.mutable_data_ptr());
    receive.keepalive = pin_ = std::make_shared<Pin>(tensor_.storage());
  }

  explicit operator bool() const { return tensor_.defined(); }
  at::Device device() const { return tensor_.device(); }

  // Returns the tensor. Throws if its storage has shrunk.
  const at::Tensor& checked() const {
    if (fits_its_storage(tensor_)) return tensor_;
    throw Error(Fault::kOther, "the storage of `out` shrank while it was being received into",
                "Wait for the receive first");
  }

  // Returns the received values if the storage has moved since they were written into it, as by
  // resize_(). Otherwise returns an undefined tensor.
  at::Tensor left_behind(const Descriptor& message) const {
    return pin_ && pin_->storage_has_moved() ? wrap(Buffer(pin_, written_), message) : at::Tensor();
  }

 private:
  at::Tensor tensor_;
  std::shared_ptr<Pin> pin_;
  std::byte* written_ = nullptr;
};

}  // namespace shm_tensor
