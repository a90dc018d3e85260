#pragma once

#include <exception>
#include <memory>

#include "python/gil.h"

namespace shm_tensor {

// Turns the C++ exception being handled into a Python error, by pybind11's and torch's rules.
inline void raise_current_exception() {
  try {
    py::cpp_function([thrown = std::current_exception()] { std::rethrow_exception(thrown); })();
  } catch (py::error_already_set& error) {
    error.restore();
  }
}

// Returns a Python callable for `Function(self, arguments)`, with `Count` positional arguments.
//
// It stands in for a bound method, since pybind11's dispatch takes a fifth of a small transfer.
template <auto Function, Py_ssize_t Count, typename Self>
py::object bind_fast(std::shared_ptr<Self> self) {
  using Holder = std::shared_ptr<Self>;
  const auto call = +[](PyObject* capsule, PyObject* const* arguments, Py_ssize_t count) {
    if (count != Count) return PyErr_Format(PyExc_TypeError, "expected %zd arguments", Count);
    try {
      const auto* holder = static_cast<Holder*>(PyCapsule_GetPointer(capsule, nullptr));
      return Function(*holder, arguments).release().ptr();
    } catch (const std::exception&) {
      raise_current_exception();
      return static_cast<PyObject*>(nullptr);
    }
  };
  static PyMethodDef method{"transfer",
                            reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call)),
                            METH_FASTCALL, nullptr};
  const py::capsule capsule(new Holder(std::move(self)),
                            [](void* holder) { delete static_cast<Holder*>(holder); });
  auto callable = py::reinterpret_steal<py::object>(PyCFunction_New(&method, capsule.ptr()));
  if (!callable) throw py::error_already_set();
  return callable;
}

}  // namespace shm_tensor
