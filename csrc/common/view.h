// A tensor as kernels see it.
#pragma once

#include <cstdint>

#include "common/arch.h"

namespace ebbtide {

enum class DType : int { kFloat32, kBFloat16, kFloat16, kFloat8, kInt16, kInt32, kInt64 };

template <int Rank>
struct View {
  char* data = nullptr;       // null for an optional tensor that was left out
  int64_t stride[Rank] = {};  // in bytes
  DType dtype = DType::kFloat32;

  EBBTIDE_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  // Address of an element; trailing indices default to 0.
  template <typename... Index>
  EBBTIDE_HOST_DEVICE char* at(Index... index) const {
    static_assert(sizeof...(Index) <= Rank);
    char* address = data;
    int axis = 0;
    ((address += stride[axis++] * static_cast<uint32_t>(index)), ...);
    return address;
  }
};

}  // namespace ebbtide
