#include <ATen/core/Tensor.h>
#include <ATen/ops/ones_like.h>
#include <torch/csrc/utils/pybind.h>

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  module.def("of", [](const at::Tensor& x) { return x.cumsum(0).div(at::ones_like(x).cumsum(0)); });
}
