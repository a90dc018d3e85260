#pragma once

#include <exception>
#include <memory>

#include "python/gil.h"

// Keeps a signal handler's exception, such as KeyboardInterrupt, from losing a call's result.
namespace shm_tensor {

// A signal handler's exception that is put off until a call's result has been stored.
class LateInterrupt {
 public:
  // Puts off `interrupt`, which may be null, or else what the handlers raise now.
  static void defer(const std::exception_ptr& interrupt) {
    try {
      if (interrupt) std::rethrow_exception(interrupt);
      if (PyErr_CheckSignals() != 0) throw py::error_already_set();
    } catch (const py::error_already_set& error) {
      if (raise_or_defer(new LateInterrupt(error)) != 0) throw py::error_already_set();
    }
  }

 private:
  explicit LateInterrupt(py::error_already_set error) : error_(std::move(error)) {
    for (py::object frame = current_frame(); !frame.is_none(); frame = frame.attr("f_back")) {
      calls_.append(place_of(frame));
    }
  }

  static py::object current_frame() {
    PyFrameObject* const frame = PyEval_GetFrame();
    return py::reinterpret_borrow<py::object>(frame != nullptr ? reinterpret_cast<PyObject*>(frame)
                                                               : Py_None);
  }
  static py::tuple place_of(const py::object& frame) {
    return py::make_tuple(frame, py::getattr(frame, "f_lasti", py::none()));
  }

  // Python 3.10, and later ones after a call with *args, look for pending calls before they store a
  // result. So it waits while the interpreter stands at one of the calls that it came from.
  static int raise_or_defer(void* kept) {
    auto* const self = static_cast<LateInterrupt*>(kept);
    if (self->calls_.contains(place_of(current_frame())) &&
        Py_AddPendingCall(raise_or_defer, self) == 0)
      return 0;
    const py::error_already_set error = self->error_;
    delete self;
    py::error_already_set(error).restore();
    return -1;
  }

  py::error_already_set error_;
  py::list calls_;
};

// Returns the object for which `object[function, *arguments]` is `function(*arguments)`.
//
// The interpreter runs signal handlers after every call of native code, before the result is
// stored, but not after a subscript.
inline py::object make_uninterrupted() {
  const binaryfunc call = [](PyObject*, PyObject* items) -> PyObject* {
    if (PyTuple_CheckExact(items) == 0 || PyTuple_GET_SIZE(items) == 0) {
      return PyErr_Format(PyExc_TypeError, "expected a function and its arguments");
    }
    PyObject** const item = PySequence_Fast_ITEMS(items);
    return PyObject_Vectorcall(item[0], item + 1, PyTuple_GET_SIZE(items) - 1, nullptr);
  };
  static PyType_Slot slots[] = {{Py_mp_subscript, reinterpret_cast<void*>(call)}, {}};
  static PyType_Spec spec{"shm_tensor._C.Uninterrupted", 0, 0, Py_TPFLAGS_DEFAULT, slots};
  const auto type = py::reinterpret_steal<py::object>(PyType_FromSpec(&spec));
  if (!type) throw py::error_already_set();
  return type();
}

}  // namespace shm_tensor
