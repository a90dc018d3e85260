#pragma once

#include <exception>
#include <memory>

#include "binding/python.h"

// Keeps a signal handler's exception, such as KeyboardInterrupt, from losing a call's result.
namespace shm_tensor::binding {

// Raises a signal handler's exception at the interpreter's next chance, and not from this call.
inline void raise_later(const std::exception_ptr& interrupt) {
  if (!interrupt) return;
  try {
    std::rethrow_exception(interrupt);
  } catch (const py::error_already_set& error) {
    const auto raise = [](void* kept) {
      const std::unique_ptr<py::error_already_set> owner(static_cast<py::error_already_set*>(kept));
      owner->restore();
      return -1;
    };
    auto* const kept = new py::error_already_set(error);
    if (Py_AddPendingCall(raise, kept) == 0) return;
    delete kept;
    throw;
  }
}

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

}  // namespace shm_tensor::binding
