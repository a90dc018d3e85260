// Labels, and the dumps of records, for Python.

#include <torch/csrc/Dtype.h>

#include "python/arguments.h"
#include "python/module.h"
#include "trace/json.h"
#include "trace/tracer.h"

namespace shm_tensor {
namespace {

std::vector<std::string> dtype_names() {
  std::vector<std::string> names(static_cast<std::size_t>(at::ScalarType::Undefined));
  for (const auto& [name, value] : py::dict(py::module_::import("torch").attr("__dict__"))) {
    if (!THPDtype_Check(value.ptr())) continue;
    const auto* dtype = reinterpret_cast<const THPDtype*>(value.ptr());
    names.at(static_cast<std::size_t>(dtype->scalar_type)) = dtype->name;
  }
  return names;
}

}  // namespace

void bind_tracing(py::module_& module) {
  using trace::Reason;
  using trace::Tracer;
  trace::name_dtypes(dtype_names());
  module.attr("RECORD_COLUMNS") = trace::kColumns;
  for (const auto& [name, reason] : {std::pair("DUMP", Reason::kDump),
                                     {"EXIT", Reason::kExit},
                                     {"PEER_LOST", Reason::kPeerLost},
                                     {"TIMEOUT", Reason::kTimeout}}) {
    module.attr(name) = static_cast<int>(reason);
  }

  module.def("pack_subject",
             [](bool is_forward, bool is_shape, std::int64_t stage, std::int64_t chunk,
                std::int64_t microbatch, std::int64_t microbatches, bool is_forward_only) {
               const Phase phase = is_forward ? Phase::kForward : Phase::kBackward;
               const Subject subject{0, Label(phase, is_shape, stage, chunk, microbatch),
                                     Step(microbatches, is_forward_only)};
               return py::bytes(reinterpret_cast<const char*>(&subject), sizeof subject);
             });
  module.def("describe_subject", [](py::handle tag) { return to_subject(tag).text(); });

  module.def("configure_tracer", [](std::string folder, std::string suffix, std::string header) {
    Tracer::get().configure({std::move(folder), std::move(suffix), std::move(header)});
  });
  module.def("dump", [](int reason) {
    return py::bytes(
        without_gil([&] { return Tracer::get().dump(static_cast<Reason>(reason)); }).value_or(""));
  });
  module.def("await_stack_request", [] { Tracer::get().await_stack_request(); }, Unlocked());
  module.def("give_stack", [](std::string stack) { Tracer::get().give_stack(std::move(stack)); });
}

}  // namespace shm_tensor
