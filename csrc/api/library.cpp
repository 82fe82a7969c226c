// The Python module, which exists so that importing it registers the ops, and queries on the build.
#include <Python.h>

#include "api/binding.h"

namespace ebbtide {
namespace {

Device described(int64_t device_index) {
  const torch::stable::accelerator::DeviceGuard guard(device_index);
  Device device;
  require_success(describe_current_device(device));
  return device;
}

int64_t compiled_compute(int64_t device_index) { return described(device_index).compute; }

bool has_warpgroup_mma(int64_t device_index) { return described(device_index).warpgroup_mma; }

}  // namespace

STABLE_TORCH_LIBRARY(ebbtide, m) {
  m.def("_compiled_compute(int device_index) -> int");
  m.def("_has_warpgroup_mma(int device_index) -> bool");
}

STABLE_TORCH_LIBRARY_IMPL(ebbtide, CompositeExplicitAutograd, m) {
  m.impl("_compiled_compute", TORCH_BOX(&compiled_compute));
  m.impl("_has_warpgroup_mma", TORCH_BOX(&has_warpgroup_mma));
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
