#include "endpoint/tensors.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>
#include <c10/core/CPUAllocator.h>

#include "os/error.h"

namespace shm_tensor {
namespace {

// Our copies move data, and are no part of the caller's autograd graph.
using NoAutograd = at::AutoDispatchBelowADInplaceOrView;

// What the storage of a wrapped tensor owns. It has no bytes once the tensor is handed over.
struct Wrapped {
  Buffer bytes;
  const void* pool;
};

void unwrap(void* wrapped) { delete static_cast<Wrapped*>(wrapped); }

const Wrapped* wrapped_by(const at::Tensor& tensor) {
  return tensor.storage().data_ptr().cast_context<Wrapped>(unwrap);
}

c10::Storage storage_over(Wrapped wrapped, std::size_t size, at::Device device) {
  void* const data = wrapped.bytes.get();
  c10::DataPtr owner(data, new Wrapped(std::move(wrapped)), unwrap, device);
  // With an allocator, resize_() moves the tensor to ordinary memory. Older torch has none for
  // CUDA.
  c10::Allocator* const allocator = device.is_cpu() ? c10::GetCPUAllocator() : nullptr;
  return {c10::Storage::use_byte_size_t(), size, std::move(owner), allocator, allocator != nullptr};
}

// Returns what kind of tensor this is and the remedy, or null if it can be sent.
const char* why_unsendable(const at::Tensor& tensor) {
  if (tensor.is_nested()) return "a nested tensor. Use its parts, from unbind()";
  if (tensor.is_quantized()) return "a quantized tensor. Use dequantize(), or int_repr()";
  if (tensor.is_meta()) return "a meta tensor, which has no data";
  if (tensor.is_mkldnn()) return "an MKL-DNN tensor. Use to_dense()";
  if (tensor.layout() != at::kStrided) return "a sparse tensor. Use to_dense(), or its parts";
  if (!tensor.is_cpu() && !tensor.is_cuda()) return "neither on the CPU nor on CUDA. Use cpu()";
  if (tensor.key_set().has(c10::DispatchKey::Python) || !tensor.has_storage()) {
    return "a wrapper without data of its own. Use the plain tensor inside, such as to_local()";
  }
  if (!fits_its_storage(tensor)) return "a tensor whose storage has been freed or has shrunk";
  if (const Wrapped* wrapped = wrapped_by(tensor); wrapped != nullptr && !wrapped->bytes) {
    return "a tensor from empty() that a send has handed over. Call empty() for each send";
  }
  return nullptr;
}

at::ScalarType dtype_of(const Descriptor& descriptor) {
  const auto dtype = static_cast<at::ScalarType>(descriptor.dtype);
  if (descriptor.dtype >= static_cast<int>(at::ScalarType::Undefined) || c10::isQIntType(dtype) ||
      c10::elementSize(dtype) != descriptor.item_bytes) {
    throw Error(Fault::kIntegrity,
                "the peer sent a dtype that this torch does not have (number " +
                    std::to_string(descriptor.dtype) + ")",
                "Run the same torch on both ranks");
  }
  return dtype;
}

}  // namespace

void check_tensor(const at::Tensor& tensor, const char* name) {
  if (const char* why = why_unsendable(tensor))
    throw Unsendable(name + (" is " + std::string(why)));
}

void check_destination(const at::Tensor& out) {
  check_tensor(out, "out");
  for (std::int64_t dim = 0; dim < out.dim() && out.numel() > 0; ++dim) {
    if (out.size(dim) > 1 && out.stride(dim) == 0) {
      throw Error(Fault::kInvalid, "out is an expanded tensor, whose elements share memory",
                  "Use clone()");
    }
  }
}

bool fits_its_storage(const at::Tensor& tensor) {
  if (tensor.numel() == 0) return true;
  std::int64_t last = tensor.storage_offset();
  for (std::int64_t dim = 0; dim < tensor.dim(); ++dim)
    last += (tensor.size(dim) - 1) * tensor.stride(dim);
  const c10::Storage& storage = tensor.storage();
  return static_cast<std::size_t>(last + 1) * tensor.itemsize() <= storage.nbytes() &&
         storage.data() != nullptr;
}

void copy_values(const at::Tensor& to, const at::Tensor& from) {
  const NoAutograd untracked;
  // Torch has no copy for its placeholder dtypes, such as uint4. They all take one byte.
  if (from.element_size() == 1 && !from.is_neg() && !to.is_neg()) {
    to.view(at::kByte).copy_(from.view(at::kByte));
  } else {
    to.copy_(from);
  }
}

at::Tensor as_flat(const at::Tensor& tensor) {
  at::Tensor flat;
  if (tensor.is_contiguous()) {
    flat = at::Tensor(
        tensor.unsafeGetTensorImpl()->shallow_copy_and_detach(c10::VariableVersion(0), true));
  } else {
    describe(tensor).tensor_bytes();  // Throws past the limits.
    flat = allocate_tensor(describe(tensor), tensor.device());
    copy_values(flat, tensor);
  }
  flat.unsafeGetTensorImpl()->set_sizes_contiguous({tensor.numel()});
  return flat;
}

Descriptor describe(at::ScalarType dtype, at::IntArrayRef shape) {
  return {static_cast<std::uint8_t>(dtype), static_cast<std::uint8_t>(c10::elementSize(dtype)),
          Placement::kHost, shape.vec()};
}

std::string type_text(const Descriptor& descriptor) {
  return c10::str(c10::toString(dtype_of(descriptor)), at::IntArrayRef(descriptor.shape));
}

at::Tensor allocate_tensor(const Descriptor& descriptor, at::Device device) {
  return at::empty(descriptor.shape, at::TensorOptions(dtype_of(descriptor)).device(device));
}

at::Tensor wrap(Buffer bytes, const Descriptor& descriptor, at::Device device, const void* pool) {
  const at::ScalarType dtype = dtype_of(descriptor);
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      storage_over({std::move(bytes), pool}, descriptor.tensor_bytes(), device),
      c10::computeDispatchKey(dtype, at::kStrided, device), c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(descriptor.shape);
  return tensor;
}

bool is_wrapped(const at::Tensor& tensor) { return wrapped_by(tensor) != nullptr; }

bool can_hand_over(const at::Tensor& tensor, const void* pool) {
  const Wrapped* const wrapped = wrapped_by(tensor);
  return wrapped != nullptr && wrapped->pool == pool && tensor.use_count() == 1 &&
         tensor.storage().use_count() == 1 && is_plain(tensor) &&
         tensor.nbytes() == tensor.storage().nbytes();
}

void mark_handed_over(const at::Tensor& tensor) {
  c10::TensorImpl* const impl = tensor.unsafeGetTensorImpl();
  impl->set_sizes_contiguous({0});
  impl->set_storage_keep_dtype(storage_over({}, 0, tensor.device()));
}

}  // namespace shm_tensor
