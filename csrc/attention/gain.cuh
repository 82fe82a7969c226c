// Scales query rows into the range of e4m3.
#pragma once

#include "common/packed.cuh"

namespace ebbtide::attention {

template <typename T>
using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;

// The power of two that brings a row's largest value above 224, and to at most e4m3's 448. That
// changes no e4m3 value, and lets fp16 hold a bf16 one.
struct Gain {
  int exponent = 0;

  __device__ static Gain for_largest(float largest) {
    return {127 + 8 - ((__float_as_int(fmaxf(largest, 0x1p-64f)) + 0x1fffff) >> 23)};
  }

  __device__ float inverse() const { return __int_as_float((127 - exponent) << 23); }

  // Unpacks a word of fp16 or bf16, and scales it. Only bf16 itself has the range for the factor.
  template <typename T>
  __device__ void apply(uint32_t word, float* values) const {
    if constexpr (std::is_same_v<T, __nv_bfloat16>) {
      uint32_t factors = (127 + exponent) * 0x00800080u;
      const Pair<T> scaled =
          __hmul2(reinterpret_cast<Pair<T>&>(word), reinterpret_cast<Pair<T>&>(factors));
      unpack<T>(reinterpret_cast<const uint32_t&>(scaled), values);
    } else {
      const float factor = __int_as_float((127 + exponent) << 23);
      unpack<T>(word, values);
      values[0] *= factor, values[1] *= factor;
    }
  }
};

// The larger magnitude in each half of two words of fp16 or bf16, with any sign. A NaN counts for
// nothing.
template <typename T>
__device__ inline uint32_t larger_magnitudes(uint32_t a, uint32_t b) {
  if constexpr (std::is_same_v<T, __half>) {
    asm("max.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
    asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  }
  return a;
}

template <typename T>
__device__ inline float larger_half(uint32_t word) {
  float values[2];
  unpack<T>(word, values);
  return fmaxf(fabsf(values[0]), fabsf(values[1]));
}

}  // namespace ebbtide::attention
