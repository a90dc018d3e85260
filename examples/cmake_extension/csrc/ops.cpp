// Narrow headers compile in a fraction of the time that <torch/extension.h> takes.
#include <ATen/ops/empty_like.h>
#include <Python.h>
#include <torch/library.h>

#include "operands.h"

namespace {

at::Tensor scaled_add_cpu(double a, const at::Tensor& x, const at::Tensor& y) {
  check_operands(x, y);
  const at::Tensor dense_x = x.contiguous();
  const at::Tensor dense_y = y.contiguous();
  at::Tensor out = at::empty_like(dense_x);
  const float* xs = dense_x.const_data_ptr<float>();
  const float* ys = dense_y.const_data_ptr<float>();
  float* outs = out.mutable_data_ptr<float>();
  for (int64_t i = 0, count = out.numel(); i < count; ++i) {
    outs[i] = static_cast<float>(a) * xs[i] + ys[i];
  }
  return out;
}

}  // namespace

TORCH_LIBRARY(scaled_add, library) {
  library.def("scaled_add(float a, Tensor x, Tensor y) -> Tensor");
}

TORCH_LIBRARY_IMPL(scaled_add, CPU, library) { library.impl("scaled_add", &scaled_add_cpu); }

// The module is empty: importing it runs the registrations above.
PyMODINIT_FUNC PyInit__C() {
  static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_C"};
  return PyModule_Create(&module);
}
