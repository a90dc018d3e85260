// What endpoints ask of Python, and how their errors reach it.

#include "endpoint/interpreter.h"

#include <sys/syscall.h>

#include "endpoint/endpoint.h"
#include "python/module.h"
#include "trace/tracer.h"

namespace shm_tensor {
namespace {

// The package's modules `errors` and `_native.cuda`. They are never released.
PyObject* errors_module = nullptr;
PyObject* cuda_module = nullptr;

template <typename Result, typename... Arguments>
Result call_cuda(const char* function, const Arguments&... arguments) {
  const WithGil gil;
  return py::handle(cuda_module).attr(function)(arguments...).template cast<Result>();
}

// Raises an Error in Python. For a timeout or a lost peer it first writes the records, since the
// exception may end the process.
void raise_in_python(const Error& error) {
  constexpr const char* kNames[] = {"",        "ShmTensorError", "PeerLost",
                                    "Timeout", "IntegrityError", "Unavailable"};
  if (error.fault() == Fault::kInvalid) return PyErr_SetString(PyExc_ValueError, error.what());
  if (error.fault() == Fault::kTimeout || error.fault() == Fault::kPeerLost) {
    const WithoutGil unlocked;
    trace::Tracer::get().dump(error.fault() == Fault::kTimeout ? trace::Reason::kTimeout
                                                               : trace::Reason::kPeerLost);
  }
  if (errors_module == nullptr) return PyErr_SetString(PyExc_RuntimeError, error.what());
  const py::object type = py::handle(errors_module).attr(kNames[static_cast<int>(error.fault())]);
  PyErr_SetObject(type.ptr(), type(error.cause(), error.remedy()).ptr());
}

}  // namespace

void interpreter::check_signals() {
  if (::syscall(SYS_gettid) != ::getpid() || Py_IsInitialized() == 0) return;
  const WithGil gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

void interpreter::stay_if_python_has_ended() {
  while (Py_IsInitialized() == 0 && ::syscall(SYS_gettid) != ::getpid()) ::pause();
}

void interpreter::with_gil(const std::function<void()>& action) {
  const WithGil gil;
  action();
}

void interpreter::without_gil(const std::function<void()>& action) {
  if (PyGILState_GetThisThreadState() == nullptr || PyGILState_Check() == 0) return action();
  const py::error_scope keeps_the_exception_in_flight;
  const WithoutGil unlocked;
  action();
}

int interpreter::receiving_device(int known) { return call_cuda<int>("receiving_device", known); }
void interpreter::empty_cache() { call_cuda<void>("empty_cache"); }
std::string interpreter::built_for() { return call_cuda<std::string>("built_for"); }
std::string interpreter::why_no_checksum_kernel() {
  return call_cuda<std::string>("why_no_checksum_kernel");
}
void interpreter::report_route(const std::string& title, const std::string& route,
                               bool expects_ipc) {
  call_cuda<void>("report_route", title, route, expects_ipc);
}
void interpreter::warn_of_staging(const std::string& reason) {
  call_cuda<void>("warn_of_staging", reason);
}

void bind_interpreter(py::module_& module) {
  // Not local to this module: torch's own bindings call the backend.
  // NOLINTNEXTLINE(performance-unnecessary-value-param): pybind11 fixes the signature.
  const auto translate = [](std::exception_ptr thrown) {
    try {
      if (thrown) std::rethrow_exception(thrown);
    } catch (const Error& error) {
      raise_in_python(error);
    } catch (const Unsendable& error) {
      PyErr_SetString(PyExc_TypeError, error.what());
    }
  };
  py::register_exception_translator(translate);
  module.def("register_callbacks", [](py::object errors, py::object cuda) {
    errors_module = errors.release().ptr();
    cuda_module = cuda.release().ptr();
  });
  module.def("retire_janitor", janitor::retire, Unlocked());
  module.def("fail_at_exit", fail_at_exit);
  module.def("is_failing_at_exit", is_failing_at_exit);
}

}  // namespace shm_tensor
