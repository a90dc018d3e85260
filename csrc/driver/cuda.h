#pragma once

#include <cstddef>
#include <cstdint>

#include "wire/device.h"

// The CUDA driver calls that we use, declared here so that a build needs no CUDA headers.
// tests/native/driver_declarations.cpp checks them against the real cuda.h.
namespace shm_tensor::cuda {

using Result = int;
using Pointer = std::uint64_t;
using Context = struct OpaqueContext*;
using Stream = struct OpaqueStream*;
using EventHandle = struct OpaqueEvent*;

constexpr Result kSuccess = 0;
constexpr Result kOutOfMemory = 2;
constexpr Result kNoCodeForGpu = 209;
constexpr Result kNotReady = 600;
constexpr unsigned kEventDisableTiming = 2;
constexpr unsigned kEventInterprocess = 4;
constexpr unsigned kStreamNonBlocking = 1;
constexpr unsigned kLazyEnablePeerAccess = 1;
constexpr unsigned kHostRegisterPortable = 1;
constexpr int kCaptureModeRelaxed = 2;
constexpr int kCapabilityMajor = 75;
constexpr int kCapabilityMinor = 76;

// clang-format off
#define SHM_TENSOR_CUDA_CALLS(X)                                                          \
  X(cuInit, (unsigned))                                                                   \
  X(cuGetErrorName, (Result, const char**))                                               \
  X(cuDeviceGet, (int*, int))                                                             \
  X(cuDeviceGetCount, (int*))                                                             \
  X(cuDeviceGetUuid_v2, (GpuUuid*, int))                                                  \
  X(cuDeviceGetAttribute, (int*, int, int))                                               \
  X(cuDeviceGetPCIBusId, (char*, int, int))                                               \
  X(cuDeviceCanAccessPeer, (int*, int, int))                                              \
  X(cuDevicePrimaryCtxRetain, (Context*, int))                                            \
  X(cuDevicePrimaryCtxRelease_v2, (int))                                                  \
  X(cuCtxGetCurrent, (Context*))                                                          \
  X(cuCtxPushCurrent_v2, (Context))                                                       \
  X(cuCtxPopCurrent_v2, (Context*))                                                       \
  X(cuMemAlloc_v2, (Pointer*, std::size_t))                                               \
  X(cuMemFree_v2, (Pointer))                                                              \
  X(cuMemHostAlloc, (void**, std::size_t, unsigned))                                      \
  X(cuMemFreeHost, (void*))                                                               \
  X(cuMemHostRegister_v2, (void*, std::size_t, unsigned))                                 \
  X(cuMemHostUnregister, (void*))                                                         \
  X(cuMemcpyDtoDAsync_v2, (Pointer, Pointer, std::size_t, Stream))                        \
  X(cuMemcpyDtoHAsync_v2, (void*, Pointer, std::size_t, Stream))                          \
  X(cuMemcpyHtoDAsync_v2, (Pointer, const void*, std::size_t, Stream))                    \
  X(cuMemsetD8Async, (Pointer, unsigned char, std::size_t, Stream))                       \
  X(cuStreamCreate, (Stream*, unsigned))                                                  \
  X(cuStreamDestroy_v2, (Stream))                                                         \
  X(cuStreamIsCapturing, (Stream, int*))                                                  \
  X(cuThreadExchangeStreamCaptureMode, (int*))                                            \
  X(cuStreamWaitEvent, (Stream, EventHandle, unsigned))                                   \
  X(cuEventCreate, (EventHandle*, unsigned))                                              \
  X(cuEventDestroy_v2, (EventHandle))                                                     \
  X(cuEventRecord, (EventHandle, Stream))                                                 \
  X(cuEventQuery, (EventHandle))                                                          \
  X(cuIpcGetMemHandle, (IpcHandle*, Pointer))                                             \
  X(cuIpcOpenMemHandle_v2, (Pointer*, IpcHandle, unsigned))                               \
  X(cuIpcCloseMemHandle, (Pointer))                                                       \
  X(cuIpcGetEventHandle, (IpcHandle*, EventHandle))                                       \
  X(cuIpcOpenEventHandle, (EventHandle*, IpcHandle))
// clang-format on

struct Driver {
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define SHM_TENSOR_DECLARE(name, parameters) Result(*name) parameters = nullptr;
  SHM_TENSOR_CUDA_CALLS(SHM_TENSOR_DECLARE)
#undef SHM_TENSOR_DECLARE
};

// Loads libcuda on the first call. Throws kUnavailable without a driver.
const Driver& load_driver();

}  // namespace shm_tensor::cuda
