// Transfers of small, plain CPU tensors, on the channel's eager path.
//
// The tensor is read or written within the call, so it needs no Pin. Whatever is refused here, any
// error in the arguments included, is left to the general path.

#include "endpoint/endpoint.h"

namespace shm_tensor {
namespace {

// Fills in `eager`, all but its `data`. Returns whether the tensor qualifies. If `is_flat`, `count`
// serves as the one dimension.
bool view_eagerly(const c10::TensorImpl& tensor, bool is_flat, std::int64_t& count,
                  EagerTensor& eager) {
  // Every other kind of tensor, and the conjugate and negative bits, has a key of its own.
  constexpr auto kPlain = c10::DispatchKeySet(c10::DispatchKey::CPU) |
                          c10::DispatchKeySet(c10::DispatchKey::ADInplaceOrView) |
                          c10::DispatchKeySet(c10::DispatchKey::AutogradCPU) |
                          c10::DispatchKeySet(c10::DispatchKey::AutocastCPU);
  if ((tensor.key_set() | kPlain) != kPlain || !tensor.has_storage() || !tensor.is_contiguous())
    return false;
  count = tensor.numel();
  const at::IntArrayRef sizes = is_flat ? at::IntArrayRef(count) : tensor.sizes();
  const std::size_t item_bytes = tensor.dtype().itemsize();
  eager.size = count * item_bytes;
  if (count == 0 || static_cast<std::size_t>(count) > EagerTensor::kMaxBytes ||
      eager.size > EagerTensor::kMaxBytes || sizes.size() > Frame::kInlineDims ||
      tensor.storage_offset() * item_bytes + eager.size > tensor.storage().nbytes() ||
      tensor.storage().data() == nullptr) {
    return false;
  }
  eager.dtype = static_cast<std::uint8_t>(c10::typeMetaToScalarType(tensor.dtype()));
  eager.item_bytes = static_cast<std::uint8_t>(item_bytes);
  eager.dim_count = static_cast<std::uint8_t>(sizes.size());
  eager.dims = sizes.data();
  return !is_profiling();
}

}  // namespace

bool Endpoint::send_eagerly(const at::Tensor& tensor, const Subject& subject, bool is_flat) {
  EagerTensor eager{subject};
  std::int64_t count = 0;
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  if (!view_eagerly(impl, is_flat, count, eager)) return false;
  eager.data = static_cast<std::byte*>(const_cast<void*>(impl.data()));
  return channel->send_eagerly(eager);
}

Channel::Eager Endpoint::receive_eagerly(const at::Tensor& out, const Subject& subject,
                                         bool is_flat, Clock::time_point* wait_began) {
  EagerTensor eager{subject};
  std::int64_t count = 0;
  c10::TensorImpl& impl = *out.unsafeGetTensorImpl();
  if (!view_eagerly(impl, is_flat, count, eager) || !background.is_empty())
    return Channel::Eager::kRefused;
  eager.data = static_cast<std::byte*>(impl.mutable_data());
  const Channel::Eager outcome = channel->receive_eagerly(eager, wait_began);
  if (outcome == Channel::Eager::kDone && !is_flat && !impl.is_inference()) impl.bump_version();
  return outcome;
}

}  // namespace shm_tensor
