#include <ATen/ATen.h>
#include <Python.h>

PyMODINIT_FUNC PyInit__C() {
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C", nullptr, -1};
  PyObject* module = PyModule_Create(&definition);
  if (!module) c10::detail::torchCheckFail("", "", 0, std::string("no module"));
  PyModule_AddIntConstant(module, "value", VALUE);
  return module;
}
