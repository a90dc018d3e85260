#include <Python.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>

namespace {

using torch::stable::Tensor;

Tensor shrink(const Tensor& input, double amount) {
  STD_TORCH_CHECK(input.scalar_type() == torch::headeronly::ScalarType::Float, "needs float32");
  STD_TORCH_CHECK(amount >= 0, "amount must not be negative");
  const Tensor x = torch::stable::contiguous(input);
  Tensor y = torch::stable::empty_like(x);
  const float* from = x.const_data_ptr<float>();
  const auto limit = static_cast<float>(amount);
  std::transform(from, from + x.numel(), y.mutable_data_ptr<float>(),
                 [&](float value) { return value - std::clamp(value, -limit, limit); });
  return y;
}

}  // namespace

STABLE_TORCH_LIBRARY(softened, library) { library.def("shrink(Tensor x, float amount) -> Tensor"); }

STABLE_TORCH_LIBRARY_IMPL(softened, CPU, library) { library.impl("shrink", TORCH_BOX(&shrink)); }

// The module is empty: importing it registers the operator.
PyMODINIT_FUNC PyInit__C() {
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C", nullptr, -1, nullptr};
  return PyModule_Create(&definition);
}
