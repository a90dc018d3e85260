#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <c10/core/CPUAllocator.h>
#include <torch/csrc/autograd/python_variable.h>

#include <string>

#include "binding/python.h"
#include "os/region.h"
#include "wire/frame.h"

// Conversions between torch's tensors and the core's bytes.
namespace shm_tensor::binding {

// Our copies move data, and are no part of the caller's autograd graph.
using NoAutograd = at::AutoDispatchBelowADInplaceOrView;

inline bool fits_its_storage(const at::Tensor& tensor) {
  if (tensor.numel() == 0) return true;
  std::int64_t last = tensor.storage_offset();
  for (std::int64_t dim = 0; dim < tensor.dim(); ++dim)
    last += (tensor.size(dim) - 1) * tensor.stride(dim);
  const c10::Storage& storage = tensor.storage();
  return static_cast<std::size_t>(last + 1) * tensor.itemsize() <= storage.nbytes() &&
         storage.data() != nullptr;
}

// Returns what kind of tensor this is and the remedy, or null if it can be sent.
inline const char* why_unsendable(const at::Tensor& tensor) {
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
  return nullptr;
}

inline const at::Tensor& to_tensor(py::handle object, const char* name) {
  if (!THPVariable_Check(object.ptr())) {
    throw py::type_error(std::string(name) + " must be a tensor, not " + type_name(object));
  }
  const at::Tensor& tensor = THPVariable_Unpack(object.ptr());
  if (const char* why = why_unsendable(tensor))
    throw py::type_error(name + (" is " + std::string(why)));
  return tensor;
}

inline const at::Tensor& to_destination(py::handle object) {
  const at::Tensor& out = to_tensor(object, "out");
  for (std::int64_t dim = 0; dim < out.dim() && out.numel() > 0; ++dim) {
    if (out.size(dim) > 1 && out.stride(dim) == 0) {
      throw py::value_error("out is an expanded tensor, whose elements share memory. Use clone()");
    }
  }
  return out;
}

inline py::object to_python(const at::Tensor& tensor) {
  auto object = py::reinterpret_steal<py::object>(THPVariable_Wrap(tensor));
  if (!object) throw py::error_already_set();
  return object;
}

// Whether a tensor's memory holds exactly its values, in order.
inline bool is_plain(const at::Tensor& tensor) {
  return tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg();
}

inline void copy_values(const at::Tensor& to, const at::Tensor& from) {
  const NoAutograd untracked;
  // Torch has no copy for its placeholder dtypes, such as uint4. They all take one byte.
  if (from.element_size() == 1 && !from.is_neg() && !to.is_neg()) {
    to.view(at::kByte).copy_(from.view(at::kByte));
  } else {
    to.copy_(from);
  }
}

inline Descriptor describe(at::ScalarType dtype, at::IntArrayRef shape) {
  return {static_cast<std::uint8_t>(dtype), static_cast<std::uint8_t>(c10::elementSize(dtype)),
          Placement::kHost, shape.vec()};
}

inline Descriptor describe(const at::Tensor& tensor) {
  return describe(tensor.scalar_type(), tensor.sizes());
}

inline at::ScalarType dtype_of(const Descriptor& descriptor) {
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

// For example "BFloat16[2, 3]".
inline std::string type_text(const Descriptor& descriptor) {
  return c10::str(c10::toString(dtype_of(descriptor)), at::IntArrayRef(descriptor.shape));
}

inline at::Tensor tensor_over(c10::Storage storage, const Descriptor& descriptor) {
  const at::ScalarType dtype = dtype_of(descriptor);
  const c10::DispatchKey key = c10::computeDispatchKey(dtype, at::kStrided, storage.device());
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), key,
                                                               c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(descriptor.shape);
  return tensor;
}

inline void drop_buffer(void* buffer) { delete static_cast<Buffer*>(buffer); }

// Returns a storage that keeps `bytes` alive.
inline c10::Storage storage_over(Buffer bytes, std::size_t size, at::Device device = at::kCPU) {
  void* const data = bytes.get();
  c10::DataPtr owner(data, new Buffer(std::move(bytes)), drop_buffer, device);
  // With an allocator, resize_() moves the tensor to ordinary memory. Older torch has none for
  // CUDA.
  c10::Allocator* const allocator = device.is_cpu() ? c10::GetCPUAllocator() : nullptr;
  return {c10::Storage::use_byte_size_t(), size, std::move(owner), allocator, allocator != nullptr};
}

inline at::Tensor wrap(Buffer bytes, const Descriptor& descriptor, at::Device device = at::kCPU) {
  return tensor_over(storage_over(std::move(bytes), descriptor.tensor_bytes(), device), descriptor);
}

}  // namespace shm_tensor::binding
