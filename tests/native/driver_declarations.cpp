// Holds our own declarations of the CUDA driver against NVIDIA's header.

#include "driver/cuda.h"

#include <cuda.h>

#include <type_traits>

namespace shm_tensor::cuda {

template <typename Ours, typename Theirs>
constexpr bool passed_alike() {
  if constexpr (std::is_pointer_v<Ours> && std::is_pointer_v<Theirs>) {
    using OurTarget = std::remove_pointer_t<Ours>;
    using TheirTarget = std::remove_pointer_t<Theirs>;
    if constexpr (std::is_same_v<Ours, Context> || std::is_same_v<Ours, Stream> ||
                  std::is_same_v<Ours, EventHandle>) {
      return (std::is_same_v<Ours, Context> && std::is_same_v<Theirs, CUcontext>) ||
             (std::is_same_v<Ours, Stream> && std::is_same_v<Theirs, CUstream>) ||
             (std::is_same_v<Ours, EventHandle> && std::is_same_v<Theirs, CUevent>);
    } else if constexpr (std::is_void_v<OurTarget>) {
      return std::is_same_v<Ours, Theirs>;
    } else {
      return passed_alike<OurTarget, TheirTarget>();
    }
  } else {
    return sizeof(Ours) == sizeof(Theirs) && std::is_class_v<Ours> == std::is_class_v<Theirs> &&
           std::is_pointer_v<Ours> == std::is_pointer_v<Theirs>;
  }
}

template <typename... Ours, typename... Theirs>
constexpr bool called_alike(Result (*)(Ours...), CUresult (*)(Theirs...)) {
  return (passed_alike<Ours, Theirs>() && ...);
}

#define SHM_TENSOR_COMPARE(name, parameters) \
  static_assert(called_alike(decltype(Driver::name){}, decltype(&::name){}), #name);
SHM_TENSOR_CUDA_CALLS(SHM_TENSOR_COMPARE)

static_assert(kOutOfMemory == CUDA_ERROR_OUT_OF_MEMORY);
static_assert(kCaptureModeRelaxed == CU_STREAM_CAPTURE_MODE_RELAXED);
static_assert(kNoCodeForGpu == CUDA_ERROR_NO_BINARY_FOR_GPU);
static_assert(kNotReady == CUDA_ERROR_NOT_READY);
static_assert(kEventDisableTiming == CU_EVENT_DISABLE_TIMING);
static_assert(kEventInterprocess == CU_EVENT_INTERPROCESS);
static_assert(kStreamNonBlocking == CU_STREAM_NON_BLOCKING);
static_assert(kLazyEnablePeerAccess == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
static_assert(kHostRegisterPortable == CU_MEMHOSTREGISTER_PORTABLE);
static_assert(kCapabilityMajor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
static_assert(kCapabilityMinor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);

}  // namespace shm_tensor::cuda
