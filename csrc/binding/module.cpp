// The one translation unit that parses torch's headers.

#include <pybind11/stl.h>

#include "binding/backend.h"
#include "binding/connecting.h"
#include "binding/fast_call.h"
#include "binding/tracing.h"
#include "binding/transfers.h"

namespace shm_tensor::binding {
namespace {

// Raises an Error in Python. For a timeout or a lost peer it first writes the records, since the
// exception may end the process.
void translate(const Error& error) {
  if (error.fault() == Fault::kTimeout || error.fault() == Fault::kPeerLost) {
    const WithoutGil unlocked;
    trace::Tracer::get().dump(error.fault() == Fault::kTimeout ? trace::Reason::kTimeout
                                                               : trace::Reason::kPeerLost);
  }
  raise_in_python(error);
}

void bind_channel(py::module_& module) {
  const auto no_timeout = py::arg("timeout") = py::none();
  py::class_<SendWork>(module, "SendWork", py::module_local())
      .def("wait", &SendWork::wait, no_timeout)
      .def("is_completed", &SendWork::is_completed)
      .def("_is_committed", &SendWork::is_committed)
      .def("_withdraw", &SendWork::withdraw);
  py::class_<ReceiveWork>(module, "ReceiveWork", py::module_local())
      .def("wait", &ReceiveWork::wait, no_timeout)
      .def("is_completed", &ReceiveWork::is_completed)
      .def("_is_committed", &ReceiveWork::is_committed)
      .def("_withdraw", &ReceiveWork::withdraw);
  const py::class_<EarlyDownload, std::shared_ptr<EarlyDownload>> download(module, "EarlyDownload",
                                                                           py::module_local());
  py::class_<Claim, std::shared_ptr<Claim>>(module, "Claim", py::module_local())
      .def(py::init<>())
      .def("withdraw", &Claim::withdraw)
      .def("source", [](Claim& claim, double seconds) {
        return without_gil([&] { return claim.await(interruptible(seconds)); });
      });

  py::class_<Endpoint, std::shared_ptr<Endpoint>>(module, "Endpoint", py::module_local())
      .def_property_readonly("send", &bind_fast<send_tensor, 3, Endpoint>)
      .def_property_readonly("recv", &bind_fast<receive_tensor, 4, Endpoint>)
      .def_property_readonly("try_recv", &bind_fast<try_receive_tensor, 2, Endpoint>)
      .def("isend", &start_send)
      .def("isend_download",
           [](Self self, const std::shared_ptr<EarlyDownload>& download, py::handle tag,
              py::handle label) {
             SendWork work(self, download, to_subject(tag, label));
             work.start();
             return work;
           })
      .def("irecv",
           [](Self self, py::handle tag, py::handle out, py::handle label) {
             return std::make_unique<ReceiveWork>(
                 self, std::make_shared<Receiving>(*self, to_subject(tag, label), out));
           })
      .def("irecv_bytes",
           [](Self self, py::handle tag, py::handle out,
              const std::optional<std::shared_ptr<Claim>>& claim) {
             return std::make_unique<ReceiveWork>(
                 self, std::make_shared<Receiving>(*self, Subject{to_tag(tag)}, out, true,
                                                   claim.value_or(nullptr)));
           })
      .def("empty", &Endpoint::empty)
      .def("stats", &Endpoint::stats)
      .def("cuda_route", &Endpoint::cuda_route)
      .def("expect_cuda", &Endpoint::expect_cuda)
      .def("abort", &Endpoint::abort)
      .def("close", [](Self self, double seconds) { self->close(interruptible(seconds)); });

  module.def("hold_for_send", &hold_for_send);
  module.def("retire_janitor", [] { Janitor::get().retire(); });
  module.attr("uninterrupted") = make_uninterrupted();
  module.def("check_destination", [](py::handle out) { to_destination(out); });
  module.def("is_profiling", &is_profiling);
  module.def("range_name", [](const std::string& action, const std::string& peer, py::handle tag,
                              py::handle label, std::int64_t bytes) {
    return range_name(action, peer, to_subject(tag, label), bytes);
  });
  module.def("to_tag", &to_tag);
  module.def("to_seconds", &to_seconds);
  module.attr("LAST_CHANCE_SECONDS") = Endpoint::kLastChanceSeconds;
}

// Exposes the CPU's and the GPU's checksum, for tests and benchmarks.
void bind_checksums(py::module_& module) {
  module.def("checksum", [](py::handle t) {
    const at::Tensor tensor = to_tensor(t, "t").cpu().contiguous();
    return checksum(nullptr, static_cast<const std::byte*>(tensor.const_data_ptr()),
                    tensor.nbytes(), 0);
  });
#ifdef SHM_TENSOR_WITH_CUDA
  module.def("launch_copy_checksum", [](std::uint64_t to, std::uint64_t from, std::size_t size,
                                        std::uint64_t sum, py::handle stream) {
    return launch_copy_checksum(to, from, size, sum, PyLong_AsVoidPtr(stream.ptr()));
  });
#endif
}

void bind(py::module_& module) {
  // NOLINTNEXTLINE(performance-unnecessary-value-param): pybind11 fixes the signature.
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      if (thrown) std::rethrow_exception(thrown);
    } catch (const Error& error) {
      translate(error);
    }
  });
  module.def("register_callbacks", [](py::object errors, py::object cuda) {
    Callbacks::errors = errors.release();
    Callbacks::is_capturing = py::object(cuda.attr("is_capturing")).release();
    Callbacks::cuda = cuda.release();
  });
  module.attr("PROTOCOL_VERSION") = kProtocolVersion;
  module.attr("MAX_POOL_BYTES") = kMaxPoolBytes;
#ifdef SHM_TENSOR_WITH_RDMA
  module.attr("WITH_RDMA") = true;
#else
  module.attr("WITH_RDMA") = false;
#endif
  bind_channel(module);
  bind_checksums(module);
  bind_sockets(module);
  bind_transports(module);
  bind_relay(module);
  bind_tracing(module);
  bind_backend(module);
}

}  // namespace
}  // namespace shm_tensor::binding

PYBIND11_MODULE(_C, module) { shm_tensor::binding::bind(module); }
