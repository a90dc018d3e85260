#pragma once

#include <torch/csrc/Dtype.h>
#include <torch/csrc/DynamicTypes.h>

#include <optional>
#include <string>

#include "binding/connecting.h"
#include "trace/json.h"
#include "trace/tracer.h"

// Records and their dumps, for Python.
namespace shm_tensor::binding {

inline std::vector<std::string> dtype_names() {
  std::vector<std::string> names(static_cast<std::size_t>(at::ScalarType::Undefined));
  for (const auto& [name, value] : py::dict(py::module_::import("torch").attr("__dict__"))) {
    if (!THPDtype_Check(value.ptr())) continue;
    const auto* dtype = reinterpret_cast<const THPDtype*>(value.ptr());
    names.at(static_cast<std::size_t>(dtype->scalar_type)) = dtype->name;
  }
  return names;
}

inline Record early_record(bool is_send, std::int64_t tag, std::uint64_t label, py::handle tensor,
                           bool any_source) {
  Record record;
  record.direction = is_send ? Direction::kSend : Direction::kReceive;
  record.tag = tag;
  record.label = Label(label);
  record.any_source = any_source;
  record.has_tensor = !tensor.is_none();
  if (record.has_tensor) record.tensor = describe(to_tensor(tensor, is_send ? "t" : "out"));
  record.tensor.tensor_bytes();  // Throws past the limits.
  return record;
}

inline void bind_tracing(py::module_& module) {
  using trace::ChannelTrace;
  using trace::Reason;
  using trace::Tracer;
  using Unlocked = py::call_guard<WithoutGil>;
  trace::name_dtypes(dtype_names());
  module.attr("RECORD_COLUMNS") = trace::kColumns;

  module.def("make_label", [](bool is_forward, bool is_shape, std::int64_t stage,
                              std::int64_t chunk, std::int64_t microbatch) {
    const Phase phase = is_forward ? Phase::kForward : Phase::kBackward;
    return Label(phase, is_shape, stage, chunk, microbatch).bits();
  });
  module.def("describe_subject", [](std::int64_t tag, std::uint64_t label) {
    return Subject{tag, Label(label)}.text();
  });

  py::enum_<RecordState>(module, "RecordState", py::module_local())
      .value("POSTED", RecordState::kPosted)
      .value("WAITING", RecordState::kWaiting)
      .value("POLLING", RecordState::kPolling)
      .value("TIMEOUT", RecordState::kTimeout)
      .value("PEER_LOST", RecordState::kPeerLost)
      .value("WITHDRAWN", RecordState::kWithdrawn)
      .value("CLOSED", RecordState::kClosed)
      .value("FAILED", RecordState::kFailed);
  py::enum_<Reason>(module, "DumpReason", py::module_local())
      .value("DUMP", Reason::kDump)
      .value("EXIT", Reason::kExit)
      .value("PEER_LOST", Reason::kPeerLost)
      .value("TIMEOUT", Reason::kTimeout);

  py::class_<ChannelTrace, std::shared_ptr<ChannelTrace>>(module, "ChannelTrace",
                                                          py::module_local())
      .def(py::init([](const EndpointConfig& config, const std::string& name) {
        auto made = std::make_shared<ChannelTrace>(config.options, name);
        Tracer::get().add(made);
        return made;
      }))
      .def("add_early",
           [](ChannelTrace& self, bool is_send, std::int64_t tag, std::uint64_t label,
              py::handle tensor, bool any_source) {
             return self.add_early(early_record(is_send, tag, label, tensor, any_source));
           })
      .def("update_early", &ChannelTrace::update_early)
      .def("forget_early", &ChannelTrace::forget_early)
      .def(
          "connect",
          [](ChannelTrace& self, const Endpoint& endpoint, const std::string& id,
             const std::string& transport) { self.connect(endpoint.channel, id, transport); },
          Unlocked())
      .def("give_up", &ChannelTrace::give_up)
      .def(
          "pending", [](const ChannelTrace& self) { return trace::rows(self.snapshot().pending); },
          Unlocked())
      .def(
          "history", [](const ChannelTrace& self) { return trace::rows(self.snapshot().history); },
          Unlocked());

  module.def("configure_tracer", [](std::string folder, std::string suffix, std::string header) {
    Tracer::get().configure({std::move(folder), std::move(suffix), std::move(header)});
  });
  module.def("dump", [](Reason reason) -> std::optional<py::bytes> {
    const auto file = without_gil([&] { return Tracer::get().dump(reason); });
    return file ? std::optional(py::bytes(*file)) : std::nullopt;
  });
  module.def("await_stack_request", [] { Tracer::get().await_stack_request(); }, Unlocked());
  module.def("give_stack", [](std::string stack) { Tracer::get().give_stack(std::move(stack)); });
}

}  // namespace shm_tensor::binding
