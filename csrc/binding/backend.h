#pragma once

#include <pybind11/chrono.h>
#include <torch/csrc/utils/pybind.h>

#include <optional>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "binding/backend_work.h"
#include "binding/forwarding_backend.h"
#include "binding/tensors.h"

namespace shm_tensor::binding {

// Older torch lacks some of the methods below, which therefore cannot say `override`.
#ifdef __clang__
#pragma clang diagnostic push
#pragma clang diagnostic ignored "-Winconsistent-missing-override"
#endif

// The backend "shm_tensor". Sends and receives go to a Group of the Python package.
//
// Everything else goes to gloo or NCCL, and never with the GIL: their threads need it to free a
// tensor, while they hold a lock that a collective waits for.
class ShmTensorBackend final : public ForwardingBackend {
 public:
  using StorePtr = c10::intrusive_ptr<c10d::Store>;
  using OptionsPtr = c10::intrusive_ptr<Options>;

  ShmTensorBackend(BackendPtr gloo, BackendPtr nccl, py::object group)
      : ForwardingBackend(std::move(gloo), std::move(nccl)), group_(std::move(group)) {}

  // Closes the group, because torch 2.4 ends a group only by dropping it.
  ~ShmTensorBackend() override {  // NOLINT(bugprone-exception-escape): only pybind11's own bugs.
    if (Py_IsInitialized() == 0) return;
    const WithGil gil;
    const py::error_scope keeps_the_exception_in_flight;
    try {
      group_->attr("close")();
    } catch (py::error_already_set& error) {
      error.discard_as_unraisable("closing a process group");
    }
    const WithoutGil unlocked;
    cpu_.reset();
    cuda_.reset();
  }

  const std::string getBackendName() const override { return "shm_tensor"; }
  py::object group() const { return py::reinterpret_borrow<py::object>(group_->ptr()); }

  WorkPtr send(std::vector<at::Tensor>& tensors, int peer, int tag) override {
    return transfer(c10d::OpType::SEND, "shm_tensor:send", "send", tensors, tag, peer);
  }

  WorkPtr recv(std::vector<at::Tensor>& tensors, int peer, int tag) override {
    return transfer(c10d::OpType::RECV, "shm_tensor:recv", "recv", tensors, tag, peer);
  }

  WorkPtr recvAnysource(std::vector<at::Tensor>& tensors, int tag) override {
    return transfer(c10d::OpType::RECVANYSOURCE, "shm_tensor:recvAnySource", "recv_from_any",
                    tensors, tag);
  }

  void monitoredBarrier(const c10d::BarrierOptions& options, bool wait_all_ranks) override {
    cpu_->monitoredBarrier(options, wait_all_ranks);
  }

  void startCoalescing() override {
    if (cuda_) cuda_->startCoalescing();
    coalesced_.emplace();
  }

  WorkPtr endCoalescing() override {
    std::vector<WorkPtr> works = std::exchange(coalesced_, {}).value_or(std::vector<WorkPtr>());
    if (WorkPtr collectives = cuda_ ? cuda_->endCoalescing() : WorkPtr()) {
      if (works.empty()) return collectives;
      works.push_back(std::move(collectives));
    }
    return c10::make_intrusive<CoalescedWork>(rank_, std::move(works));
  }

  void eagerConnectSingleDevice(at::Device device) override {
    if (!cuda_) return;
    cuda_->setBoundDeviceId(device);
    cuda_->eagerConnectSingleDevice(device);
  }

  void registerOnCompletionHook(
      std::function<void(std::shared_ptr<c10d::WorkInfo>)>&& hook) override {
    auto copy = hook;
    route().registerOnCompletionHook(std::move(copy));
    onCompletionHook_ = std::move(hook);  // For hasHooks(), which is not virtual.
  }

  // NOLINTBEGIN(modernize-use-override)
  void setTimeout(std::chrono::milliseconds timeout) { call("set_timeout", timeout); }
  void shutdown() { call("shutdown"); }
  void abort() { call("abort"); }

  BackendPtr split(const StorePtr& store, const std::vector<int>& ranks,
                   const OptionsPtr& options) {
    const auto of_nccl = [&](auto& nccl) -> decltype(nccl.split(store, ranks, options)) {
      return nccl.split(store, ranks, options);
    };
    return derive(of_nccl, "split", store, options, ranks);
  }

  BackendPtr merge(const StorePtr& store, const OptionsPtr& options, const int& rank,
                   const int& size) {
    const auto of_nccl = [&](auto& nccl) -> decltype(nccl.merge(store, options, rank, size)) {
      return nccl.merge(store, options, rank, size);
    };
    return derive(of_nccl, "merge", store, options, rank, size);
  }
  // NOLINTEND(modernize-use-override)

 private:
  template <typename... Peer>
  WorkPtr transfer(c10d::OpType type, const char* title, const char* method,
                   const std::vector<at::Tensor>& tensors, int tag, Peer... peer) {
    TORCH_CHECK(tensors.size() == 1, "shm_tensor sends and receives one tensor at a time");
    const WithGil gil;
    WorkPtr work = c10::make_intrusive<TransferWork>(
        rank_, type, title, tensors, group_->attr(method)(to_python(tensors[0]), tag, peer...));
    if (coalesced_) coalesced_->push_back(work);
    return work;
  }

  template <typename... Arguments>
  void call(const char* method, const Arguments&... arguments) const {
    const WithGil gil;
    group_->attr(method)(arguments...);
  }

  // Returns the backend of a group that is split or merged from this one, or null on a rank outside
  // that group.
  template <typename OfNccl, typename... Arguments>
  BackendPtr derive(const OfNccl& of_nccl, const char* method, const StorePtr& store,
                    const OptionsPtr& options, const Arguments&... arguments) {
    // Torch 2.13 calls this once for each device. A second rendezvous would find the first's keys.
    if (derived_store_.lock() == store) return derived_.lock();
    BackendPtr backend;
    if constexpr (std::is_invocable_v<OfNccl, c10d::Backend&>) {
      const BackendPtr nccl = cuda_ ? of_nccl(*cuda_) : BackendPtr();
      const WithGil gil;
      const py::object made = group_->attr(method)(store, options->timeout, nccl, arguments...);
      if (!made.is_none()) backend = made.cast<BackendPtr>();
    }
    derived_store_ = store;
    derived_ = backend;
    return backend;
  }

  PythonRef group_;
  c10::weak_intrusive_ptr<c10d::Store> derived_store_{StorePtr()};
  c10::weak_intrusive_ptr<c10d::Backend> derived_{BackendPtr()};
  std::optional<std::vector<WorkPtr>> coalesced_;
};

#ifdef __clang__
#pragma clang diagnostic pop
#endif

inline void bind_backend(py::module_& module) {
  py::module_::import("torch.distributed");  // Registers the base class.
  py::class_<ShmTensorBackend, c10d::Backend, c10::intrusive_ptr<ShmTensorBackend>>(module,
                                                                                    "Backend")
      .def(py::init([](BackendPtr gloo, const std::optional<BackendPtr>& nccl, py::object group) {
        return c10::make_intrusive<ShmTensorBackend>(std::move(gloo), nccl.value_or(BackendPtr()),
                                                     std::move(group));
      }))
      .def_property_readonly("group", &ShmTensorBackend::group)
      // Forwards attributes that only NCCL's or gloo's own class has, such as `options`.
      .def("__getattr__", [](const ShmTensorBackend& backend, const py::str& name) {
        return py::object(backend.group().attr("collectives").attr(name));
      });
}

}  // namespace shm_tensor::binding
