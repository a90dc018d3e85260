#include "kernels/copy_checksum.h"

#include <cuda_runtime.h>

#include <algorithm>

namespace shm_tensor {
namespace {

constexpr unsigned kThreads = 256;
constexpr unsigned kWarp = 32;

__global__ void __launch_bounds__(kThreads)
    copy_checksum(unsigned char* to, const unsigned char* from, std::size_t size,
                  unsigned long long* total) {
  unsigned long long sum =
      copy_checksum_thread(to, from, size, std::size_t{blockIdx.x} * kThreads + threadIdx.x,
                           std::size_t{gridDim.x} * kThreads);
  for (unsigned lanes = kWarp / 2; lanes > 0; lanes /= 2) {
    sum += __shfl_down_sync(0xffffffff, sum, lanes);
  }
  // One atomic for each block, since they all hit the same word.
  __shared__ unsigned long long warp_sums[kThreads / kWarp];
  if (threadIdx.x % kWarp == 0) warp_sums[threadIdx.x / kWarp] = sum;
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (unsigned warp = 1; warp < kThreads / kWarp; ++warp) sum += warp_sums[warp];
  atomicAdd(total, sum);
}

}  // namespace

int launch_copy_checksum(std::uint64_t to, std::uint64_t from, std::size_t size, std::uint64_t sum,
                         void* stream) {
  constexpr std::size_t kBytesPerBlock = std::size_t{kThreads} * 64;
  const auto blocks = static_cast<unsigned>(std::min<std::size_t>(size / kBytesPerBlock + 1, 4096));
  void* arguments[] = {&to, &from, &size, &sum};
  const cudaError_t result = cudaLaunchKernel(copy_checksum, dim3(blocks), dim3(kThreads),
                                              arguments, 0, static_cast<cudaStream_t>(stream));
  // Clear the error, which we report ourselves. Torch would otherwise blame its next kernel.
  if (result != cudaSuccess) cudaGetLastError();
  return result;
}

}  // namespace shm_tensor
