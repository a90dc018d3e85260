// A Store crosses the binding only if this module shares torch's pybind11. Tensors always do.
#include <pybind11/pybind11.h>

#include <torch/csrc/distributed/c10d/Store.hpp>

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  module.def("add",
             [](c10d::Store& store, const std::string& key) { return store.add(key, 1); });
}
