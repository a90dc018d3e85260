#include <ATen/core/Tensor.h>
#include <torch/csrc/utils/pybind.h>

namespace {

at::Tensor clip_norm(const at::Tensor& x, double max_norm) {
  TORCH_CHECK(max_norm > 0, "max_norm must be positive");
  return x.div(x.norm().div(max_norm).clamp_min(1));
}

}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) { module.def("clip_norm", &clip_norm); }
