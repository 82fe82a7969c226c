// The Python module, which exists so that importing it registers the ops, and queries on the build.
#include <Python.h>

#include "common/binding.h"

namespace ebbtide {
namespace {

int64_t compiled_compute(int64_t device_index) {
  const torch::stable::accelerator::DeviceGuard guard(device_index);
  Device device;
  require_success(describe_current_device(device));
  return device.compute;
}

}  // namespace

STABLE_TORCH_LIBRARY(ebbtide, m) { m.def("_compiled_compute(int device_index) -> int"); }

STABLE_TORCH_LIBRARY_IMPL(ebbtide, CompositeExplicitAutograd, m) {
  m.impl("_compiled_compute", TORCH_BOX(&compiled_compute));
}

}  // namespace ebbtide

PyMODINIT_FUNC PyInit__C() {
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C", nullptr, -1};
  PyObject* module = PyModule_Create(&definition);
  if (module && PyModule_AddStringConstant(module, "ARCHITECTURES", EBBTIDE_ARCHITECTURES) < 0) {
    Py_CLEAR(module);
  }
  return module;
}
