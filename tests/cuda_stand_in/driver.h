#pragma once

#include "driver/cuda.h"

// The part of libcuda that the product calls, and what the tests add.
namespace shm_tensor::cuda {
extern "C" {

// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define STAND_IN_DECLARE(name, parameters) Result name parameters;
SHM_TENSOR_CUDA_CALLS(STAND_IN_DECLARE)
#undef STAND_IN_DECLARE

// Holds the stream until a word of pinned memory is at least `value`.
Result cuStreamWaitValue32_v2(Stream stream, Pointer word, std::uint32_t value, unsigned flags);
}
}  // namespace shm_tensor::cuda
