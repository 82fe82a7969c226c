// The kernels read types and strides at run time, which at batch 1 costs more than the maths. Their
// pinned builds first overwrite these fields with the same constants, and the compiler folds the
// generality away. The host picks a pinned build where pinning would change nothing.
//
// A family of kernels lists its fields in visit_common_case(visit, arguments...).
#pragma once

#include "common/arch.h"

namespace ebbtide {

template <typename... Args>
EBBTIDE_HOST_DEVICE void pin_common_case(Args&... args) {
  visit_common_case([](auto& field, auto constant) { field = constant; }, args...);
}

template <typename... Args>
EBBTIDE_HOST_DEVICE bool is_common_case(const Args&... args) {
  bool same = true;
  visit_common_case([&](const auto& field, auto constant) { same &= field == constant; }, args...);
  return same;
}

}  // namespace ebbtide
