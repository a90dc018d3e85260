// Built against the tests' stand-in torch. Reports what it was compiled with.
#include <ATen/ATen.h>
#include <Python.h>
#include <pybind11/pybind11.h>

int core_abi();
long core_standard();

PyMODINIT_FUNC PyInit__C() {
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C"};
  PyObject* module = PyModule_Create(&definition);
  if (module == nullptr) {
    c10::detail::torchCheckFail(__func__, __FILE__, __LINE__, std::string("no module"));
  }
  PyModule_AddStringConstant(module, "torch_version", STAND_IN_VERSION);
  PyModule_AddStringConstant(module, "pybind11", STAND_IN_PYBIND11);
  PyModule_AddIntConstant(module, "abi", core_abi());
  PyModule_AddIntConstant(module, "standard", core_standard());
  return module;
}
