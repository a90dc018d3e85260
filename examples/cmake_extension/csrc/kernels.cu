#include <ATen/ops/empty_like.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/library.h>

#include "operands.h"

namespace scaled_add {

constexpr int64_t kThreads = 256;

__global__ void kernel(float a, const float* x, const float* y, float* out, int64_t count) {
  const int64_t i = blockIdx.x * kThreads + threadIdx.x;
  if (i < count) {
    out[i] = a * x[i] + y[i];
  }
}

at::Tensor launch(double a, const at::Tensor& x, const at::Tensor& y) {
  check_operands(x, y);
  const c10::cuda::CUDAGuard device(x.device());
  const at::Tensor dense_x = x.contiguous();
  const at::Tensor dense_y = y.contiguous();
  at::Tensor out = at::empty_like(dense_x);
  const int64_t count = out.numel();
  if (count > 0) {
    const auto blocks = static_cast<unsigned>((count + kThreads - 1) / kThreads);
    kernel<<<blocks, kThreads, 0, c10::cuda::getCurrentCUDAStream()>>>(
        static_cast<float>(a), dense_x.const_data_ptr<float>(), dense_y.const_data_ptr<float>(),
        out.mutable_data_ptr<float>(), count);
    C10_CUDA_KERNEL_LAUNCH_CHECK();
  }
  return out;
}

}  // namespace scaled_add

TORCH_LIBRARY_IMPL(scaled_add, CUDA, library) { library.impl("scaled_add", &scaled_add::launch); }
