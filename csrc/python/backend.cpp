// The torch.distributed backend, for Python.

#include "c10d/backend.h"

#include <pybind11/chrono.h>
#include <torch/csrc/utils/pybind.h>

#include "python/module.h"

namespace shm_tensor {
namespace {

class PythonGroup final : public Group {
 public:
  explicit PythonGroup(py::object group) : object(group.release()) {}

  // Closes the group, because torch 2.4 ends a group only by dropping it.
  ~PythonGroup() override {  // NOLINT(bugprone-exception-escape): only pybind11's own bugs.
    if (Py_IsInitialized() == 0) return;
    const WithGil gil;
    const py::error_scope keeps_the_exception_in_flight;
    try {
      object.attr("close")();
    } catch (py::error_already_set& error) {
      error.discard_as_unraisable("closing a process group");
    }
    object.dec_ref();
  }

  void call(const char* method, std::optional<std::int64_t> argument) override {
    const WithGil gil;
    argument ? object.attr(method)(*argument) : object.attr(method)();
  }

  BackendPtr derive(const char* method, const StorePtr& store, std::chrono::milliseconds timeout,
                    const BackendPtr& nccl, const std::vector<int>& numbers) override {
    const WithGil gil;
    const py::object made = object.attr(method)(store, timeout, nccl, numbers);
    return made.is_none() ? BackendPtr() : made.cast<BackendPtr>();
  }

  const py::handle object;
};

py::object group_of(const ShmTensorBackend& backend) {
  return py::reinterpret_borrow<py::object>(static_cast<PythonGroup&>(backend.group()).object);
}

}  // namespace

void bind_backend(py::module_& module) {
  py::class_<Peers, std::shared_ptr<Peers>>(module, "Peers", py::module_local())
      .def(py::init<std::vector<std::int64_t>, int, double>())
      .def("add", &Peers::add, Unlocked())
      .def(
          "fail", [](Peers& self, const std::string& text) { self.fail({Fault::kOther, text}); },
          Unlocked())
      .def("keep_watching", &Peers::keep_watching, Unlocked())
      .def("set_timeout", [](Peers& self, double seconds) { self.timeout = seconds; });

  py::module_::import("torch.distributed");  // Registers the base class.
  py::class_<ShmTensorBackend, c10d::Backend, c10::intrusive_ptr<ShmTensorBackend>>(module,
                                                                                    "Backend")
      .def(py::init([](BackendPtr gloo, const std::optional<BackendPtr>& nccl,
                       std::shared_ptr<Peers> peers, py::object group) {
        return c10::make_intrusive<ShmTensorBackend>(
            std::move(gloo), nccl.value_or(BackendPtr()), std::move(peers),
            std::make_unique<PythonGroup>(std::move(group)));
      }))
      .def_property_readonly("group", group_of)
      // Forwards attributes that only NCCL's or gloo's own class has, such as `options`.
      .def("__getattr__", [](const ShmTensorBackend& backend, const py::str& name) {
        return py::object(group_of(backend).attr("collectives").attr(name));
      });
}

}  // namespace shm_tensor
