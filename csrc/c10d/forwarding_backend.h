#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <type_traits>
#include <vector>

// A c10d::Backend that passes each call on to the backend for its tensors' device.
namespace shm_tensor {

using BackendPtr = c10::intrusive_ptr<c10d::Backend>;

class RoutingBackend : public c10d::Backend {
 public:
  // `cuda` may be null, and then `cpu` takes everything.
  RoutingBackend(BackendPtr cpu, BackendPtr cuda)
      : Backend(cpu->getRank(), cpu->getSize()), cpu_(std::move(cpu)), cuda_(std::move(cuda)) {}

 protected:
  // Returns the backend for the first argument that names a device. Without one, the GPU's.
  template <typename... Arguments>
  c10d::Backend& route(const Arguments&... arguments) const {
    std::optional<bool> on_gpu;
    ((on_gpu = on_gpu ? on_gpu : is_on_gpu(arguments)), ...);
    return cuda_ && on_gpu.value_or(true) ? *cuda_ : *cpu_;
  }

  BackendPtr cpu_;
  BackendPtr cuda_;

 private:
  template <typename Other>
  static std::optional<bool> is_on_gpu(const Other&) {
    return std::nullopt;
  }
  template <typename Item>
  static std::optional<bool> is_on_gpu(const std::vector<Item>& items) {
    return items.empty() ? std::nullopt : is_on_gpu(items.front());
  }
  static std::optional<bool> is_on_gpu(const at::Tensor& tensor) { return tensor.is_cuda(); }
  static std::optional<bool> is_on_gpu(const c10d::BarrierOptions& options) {
    return !options.device_ids.empty() || (options.device && options.device->is_cuda());
  }
};

// Methods come and go with each torch, and vendors' builds do not keep to the version numbers. So
// each is forwarded only if this torch declares it, with whatever signature it has there.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define SHM_TENSOR_FORWARDER(name, qualifier)                                             \
  template <typename Base, typename Result, typename... Arguments>                        \
  struct Forward_##name<Base, Result (c10d::Backend::*)(Arguments...) qualifier> : Base { \
    using Base::Base;                                                                     \
    Result name(Arguments... arguments) qualifier override {                              \
      return this->route(arguments...).name(std::forward<Arguments>(arguments)...);       \
    }                                                                                     \
  };
#define SHM_TENSOR_DEFINE(name)                                   \
  template <typename Base, typename Signature>                    \
  struct Forward_##name : Base {                                  \
    using Base::Base;                                             \
  };                                                              \
  SHM_TENSOR_FORWARDER(name, )                                    \
  SHM_TENSOR_FORWARDER(name, const)                               \
  template <typename Backend>                                     \
  auto signature_of_##name(Backend*) -> decltype(&Backend::name); \
  void signature_of_##name(...);                                  \
  template <typename Base>                                        \
  using With_##name =                                             \
      Forward_##name<Base, decltype(signature_of_##name(static_cast<c10d::Backend*>(nullptr)))>;
#define SHM_TENSOR_OPEN(name) With_##name <
#define SHM_TENSOR_CLOSE(name) >
// NOLINTEND(bugprone-macro-parentheses)

// clang-format off
#define SHM_TENSOR_FORWARDED(X)                                                                    \
  X(broadcast) X(allreduce) X(allreduce_sparse) X(allreduce_coalesced) X(reduce) X(barrier)        \
  X(allgather) X(_allgather_base) X(all_gather_single) X(allgather_coalesced)                      \
  X(allgather_into_tensor_coalesced) X(all_gather_single_coalesced)                                \
  X(gather) X(gather_single) X(gather_into_tensor) X(scatter)                                      \
  X(reduce_scatter) X(_reduce_scatter_base) X(reduce_scatter_single)                               \
  X(reduce_scatter_tensor_coalesced) X(reduce_scatter_single_coalesced)                            \
  X(alltoall) X(alltoall_base) X(all_to_all_single)                                                \
  X(getBackendOptions) X(getError) X(isInitialized) X(supportsSplitting) X(supportsTimeEstimation) \
  X(getSequenceNumberForGroup) X(setSequenceNumberForGroup) X(addEphemeralTimeout)                 \
  X(waitForPendingWorks) X(enableCollectivesTiming) X(registerAbortHook) X(unregisterAbortHook)    \
  X(getMemAllocator) X(allocateTensor) X(supportsTensorAlloc) X(supportsWindow) X(new_window)      \
  X(suspend) X(resume) X(getMemoryStats)

SHM_TENSOR_FORWARDED(SHM_TENSOR_DEFINE)

using ForwardingBackend =
    SHM_TENSOR_FORWARDED(SHM_TENSOR_OPEN) RoutingBackend SHM_TENSOR_FORWARDED(SHM_TENSOR_CLOSE);
// clang-format on

}  // namespace shm_tensor
