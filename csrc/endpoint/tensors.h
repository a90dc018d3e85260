#pragma once

#include <ATen/core/Tensor.h>

#include <stdexcept>
#include <string>

#include "os/region.h"
#include "wire/frame.h"

// Conversions between torch's tensors and the core's bytes.
namespace shm_tensor {

// A kind of tensor that cannot be transferred. Python gets a TypeError.
struct Unsendable : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

// Throw unless the tensor can be sent, or received into. `name` is the argument's.
void check_tensor(const at::Tensor& tensor, const char* name);
void check_destination(const at::Tensor& out);
bool fits_its_storage(const at::Tensor& tensor);

// Whether a tensor's memory holds exactly its values, in order.
inline bool is_plain(const at::Tensor& tensor) {
  return tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg();
}

void copy_values(const at::Tensor& to, const at::Tensor& from);
// Returns the values in one dimension, apart from autograd. A contiguous tensor is not copied.
at::Tensor as_flat(const at::Tensor& tensor);

Descriptor describe(at::ScalarType dtype, at::IntArrayRef shape);
inline Descriptor describe(const at::Tensor& tensor) {
  return describe(tensor.scalar_type(), tensor.sizes());
}
// For example "BFloat16[2, 3]".
std::string type_text(const Descriptor& descriptor);

at::Tensor allocate_tensor(const Descriptor& descriptor, at::Device device);
// Returns a tensor that keeps `bytes` alive. `pool` stands for the pool that it may be sent from.
at::Tensor wrap(Buffer bytes, const Descriptor& descriptor, at::Device device = at::kCPU,
                const void* pool = nullptr);
bool is_wrapped(const at::Tensor& tensor);

// Whether the tensor is a whole block of `pool`, and nothing else refers to it or to its memory.
bool can_hand_over(const at::Tensor& tensor, const void* pool);
// Leaves a tensor with no elements, and makes check_tensor() refuse it.
void mark_handed_over(const at::Tensor& tensor);

}  // namespace shm_tensor
