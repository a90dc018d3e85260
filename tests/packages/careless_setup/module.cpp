#include <Python.h>
#include <c10/core/DeviceType.h>

PyMODINIT_FUNC PyInit__C() {
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C"};
  PyObject* module = PyModule_Create(&definition);
  // A std::string comes back from torch, so a wrong ABI would fail at import.
  PyModule_AddStringConstant(module, "device", c10::DeviceTypeName(c10::kCPU).c_str());
  return module;
}
