#pragma once

#include <torch/csrc/autograd/python_variable.h>

#include <cmath>
#include <string>

#include "python/gil.h"
#include "wire/label.h"

// Conversions of the arguments of transfers, with errors that name the argument.
namespace shm_tensor {

inline std::string type_name(py::handle object) { return Py_TYPE(object.ptr())->tp_name; }

inline const at::Tensor& to_tensor(py::handle object, const char* name) {
  if (THPVariable_CheckExact(object.ptr()) || THPVariable_Check(object.ptr()))
    return THPVariable_Unpack(object.ptr());
  throw py::type_error(std::string(name) + " must be a tensor, not " + type_name(object));
}

// Returns an undefined tensor for None.
inline const at::Tensor& to_out(py::handle object) {
  static const at::Tensor none;
  return object.is_none() ? none : to_tensor(object, "out");
}

// Returns None for an undefined tensor.
inline py::object to_python(const at::Tensor& tensor) {
  auto object = py::reinterpret_steal<py::object>(THPVariable_Wrap(tensor));
  if (!object) throw py::error_already_set();
  return object;
}

// Converts a tag, which may be a LabelledTag of _native/labels.py.
inline Subject to_subject(py::handle tag) {
  if (PyIndex_Check(tag.ptr()) == 0) {
    throw py::type_error("tag must be an integer, not " + type_name(tag));
  }
  Subject subject;
  if (PyLong_CheckExact(tag.ptr()) == 0) {
    static PyObject* const name = PyUnicode_InternFromString("_subject");
    const py::object packed = py::getattr(tag, name, py::none());
    if (PyBytes_Check(packed.ptr()) && PyBytes_GET_SIZE(packed.ptr()) == sizeof subject) {
      std::memcpy(&subject, PyBytes_AS_STRING(packed.ptr()), sizeof subject);
    }
  }
  subject.tag = PyLong_AsLongLong(tag.ptr());
  if (subject.tag >= 0) return subject;
  PyErr_Clear();
  throw py::value_error("tag must be from 0 to 2**63 - 1, not " +
                        py::repr(tag).cast<std::string>());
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

}  // namespace shm_tensor
