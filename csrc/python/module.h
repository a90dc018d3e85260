#pragma once

#include <pybind11/stl.h>

#include "python/gil.h"

// The parts of the module shm_tensor._C, which python/shm_tensor/_C.pyi declares.
namespace shm_tensor {

void bind_interpreter(py::module_& module);
void bind_endpoint(py::module_& module);
void bind_handshake(py::module_& module);
void bind_tracing(py::module_& module);
void bind_backend(py::module_& module);

}  // namespace shm_tensor
