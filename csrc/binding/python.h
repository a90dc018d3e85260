#pragma once

#include <pybind11/pybind11.h>
#include <unistd.h>

#include <cmath>
#include <string>

#include "os/deadline.h"
#include "os/error.h"
#include "wire/label.h"

// The GIL, exceptions and plain arguments.
namespace shm_tensor::binding {

namespace py = pybind11;

// Calls `take` to get the GIL, or sleeps for ever if the interpreter is shutting down.
//
// Python ends a daemon thread that asks for the GIL at that time by unwinding it, which aborts the
// process if a destructor is on the stack.
template <typename Take>
void take_gil_or_sleep(const Take& take) noexcept {
  try {
    take();
  } catch (...) {
    while (true) ::pause();
  }
}

// The Python modules that the package registers when it loads this one. They are never released.
struct Callbacks {
  static inline py::handle errors;
  static inline py::handle cuda;
  static inline py::handle is_capturing;  // cuda.is_capturing, cached for every receive.
};

class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil() {
    take_gil_or_sleep([this] { PyEval_RestoreThread(state_); });
  }

 private:
  PyThreadState* state_;
};

template <typename Action>
auto without_gil(const Action& action) {
  const WithoutGil unlocked;
  return action();
}

class WithGil {
 public:
  WithGil() {
    take_gil_or_sleep([this] { state_ = PyGILState_Ensure(); });
  }
  WithGil(const WithGil&) = delete;
  WithGil& operator=(const WithGil&) = delete;
  ~WithGil() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_{};
};

inline void run_signal_handlers() {
  const WithGil gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

inline Deadline interruptible(double seconds) { return Deadline(seconds, run_signal_handlers); }

inline void raise_in_python(const Error& error) {
  if (error.fault() == Fault::kInvalid) return PyErr_SetString(PyExc_ValueError, error.what());
  const char* name = "ShmTensorError";
  if (error.fault() == Fault::kPeerLost) name = "PeerLost";
  if (error.fault() == Fault::kTimeout) name = "Timeout";
  if (error.fault() == Fault::kIntegrity) name = "IntegrityError";
  if (error.fault() == Fault::kUnavailable) name = "Unavailable";
  if (!Callbacks::errors) return PyErr_SetString(PyExc_RuntimeError, error.what());
  const py::object type = Callbacks::errors.attr(name);
  PyErr_SetObject(type.ptr(), type(error.cause(), error.remedy()).ptr());
}

inline std::string type_name(py::handle object) { return Py_TYPE(object.ptr())->tp_name; }

inline std::int64_t to_tag(py::handle tag) {
  if (PyIndex_Check(tag.ptr()) == 0) {
    throw py::type_error("tag must be an integer, not " + type_name(tag));
  }
  const std::int64_t value = PyLong_AsLongLong(tag.ptr());
  if (value >= 0) return value;
  PyErr_Clear();
  throw py::value_error("tag must be from 0 to 2**63 - 1, not " +
                        py::repr(tag).cast<std::string>());
}

// Converts a call's tag and label. `label` is from make_label(), or 0.
inline Subject to_subject(py::handle tag, py::handle label) {
  return {to_tag(tag), Label(PyLong_AsUnsignedLongLongMask(label.ptr()))};
}

// Converts a timeout, which is seconds, a timedelta, or None for `fallback`.
inline double to_seconds(py::handle timeout, double fallback) {
  if (timeout.is_none()) return fallback;
  const bool timedelta = !PyNumber_Check(timeout.ptr()) && py::hasattr(timeout, "total_seconds");
  const double seconds =
      timedelta ? timeout.attr("total_seconds")().cast<double>() : PyFloat_AsDouble(timeout.ptr());
  if (seconds >= 0 && std::isfinite(seconds)) return seconds;
  PyErr_Clear();
  throw py::value_error("timeout must be a finite number of seconds, 0 or more, not " +
                        py::repr(timeout).cast<std::string>());
}

}  // namespace shm_tensor::binding
