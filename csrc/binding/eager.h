#pragma once

#include "binding/endpoint.h"

// Blocking calls with small, plain CPU tensors, on the channel's eager path.
//
// The GIL is held while the tensor is read or written, so it needs no Pin. Each call returns false
// to leave the transfer, and any error in its arguments, to the general path.
namespace shm_tensor::binding {

// Fills in `eager`, all but its `data`. Returns the tensor, or null if it does not qualify.
inline c10::TensorImpl* view_eagerly(py::handle object, EagerTensor& eager) {
  // Every other kind of tensor, and the conjugate and negative bits, has a key of its own.
  constexpr auto kPlain = c10::DispatchKeySet(c10::DispatchKey::CPU) |
                          c10::DispatchKeySet(c10::DispatchKey::ADInplaceOrView) |
                          c10::DispatchKeySet(c10::DispatchKey::AutogradCPU) |
                          c10::DispatchKeySet(c10::DispatchKey::AutocastCPU);
  if (!THPVariable_CheckExact(object.ptr())) return nullptr;
  c10::TensorImpl* const tensor = THPVariable_Unpack(object.ptr()).unsafeGetTensorImpl();
  if ((tensor->key_set() | kPlain) != kPlain || !tensor->has_storage() ||
      !tensor->is_contiguous()) {
    return nullptr;
  }
  const at::IntArrayRef sizes = tensor->sizes();
  const std::size_t item_bytes = tensor->dtype().itemsize();
  const auto count = static_cast<std::size_t>(tensor->numel());
  const auto first = static_cast<std::size_t>(tensor->storage_offset());
  if (count == 0 || count > EagerTensor::kMaxBytes / item_bytes ||
      sizes.size() > Frame::kInlineDims ||
      (first + count) * item_bytes > tensor->storage().nbytes() ||
      tensor->storage().data() == nullptr) {
    return nullptr;
  }
  eager.dtype = static_cast<std::uint8_t>(c10::typeMetaToScalarType(tensor->dtype()));
  eager.item_bytes = static_cast<std::uint8_t>(item_bytes);
  eager.dim_count = static_cast<std::uint32_t>(sizes.size());
  eager.dims = sizes.data();
  eager.size = count * item_bytes;
  return tensor;
}

inline bool send_eagerly(Endpoint& endpoint, py::handle t, const Subject& subject) {
  EagerTensor eager{subject};
  const c10::TensorImpl* const tensor = view_eagerly(t, eager);
  if (tensor == nullptr || is_profiling()) return false;
  eager.data = static_cast<std::byte*>(const_cast<void*>(tensor->data()));
  return endpoint.channel->send_eagerly(eager);
}

inline bool receive_eagerly(Endpoint& endpoint, py::handle out, const Subject& subject) {
  if (is_profiling()) return false;
  Clock::time_point wait_began;
  for (const bool is_last_try : {false, true}) {
    // Inspect the tensor on each try: other threads may have changed it during the spin.
    EagerTensor eager{subject};
    c10::TensorImpl* const tensor = view_eagerly(out, eager);
    if (tensor == nullptr || !endpoint.background.is_empty()) break;
    eager.data = static_cast<std::byte*>(tensor->mutable_data());
    const Channel::Eager outcome = endpoint.channel->receive_eagerly(eager, wait_began);
    if (outcome == Channel::Eager::kDone) {
      if (!tensor->is_inference()) tensor->bump_version();
      return true;
    }
    if (outcome == Channel::Eager::kRefused || is_last_try) break;
    wait_began = without_gil([&] { return endpoint.channel->spin_for_frame(); });
  }
  return false;
}

}  // namespace shm_tensor::binding
