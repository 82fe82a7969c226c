// General kernels read dtypes and strides at run time, which at batch 1 costs more than the maths.
// A specialised kernel comes from the same source, but first overwrites those fields with
// constants, which the compiler then folds. The host picks it only if the fields already have those
// values.
//
// A family of kernels lists its fields in visit_specialised_fields(visit, arguments...).
#pragma once

#include "common/arch.h"

namespace ebbtide {

template <typename... Args>
EBBTIDE_HOST_DEVICE void specialise(Args&&... args) {
  visit_specialised_fields([](auto& field, auto constant) { field = constant; }, args...);
}

template <typename... Args>
EBBTIDE_HOST_DEVICE bool can_specialise(const Args&... args) {
  bool same = true;
  visit_specialised_fields([&](const auto& field, auto constant) { same &= field == constant; },
                           args...);
  return same;
}

}  // namespace ebbtide
