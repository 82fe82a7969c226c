// The fp32, bf16, fp16 or e4m3 values in a 32-bit word.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstdint>
#include <type_traits>

namespace ebbtide {

// Four e4m3 values as fp16, exactly. Only for targets whose Arch has float8.
__device__ inline uint2 widen_e4m3(uint32_t word) {
  uint2 halves;
  asm("{\n"
      ".reg .b16 low, high;\n"
      "mov.b32 {low, high}, %2;\n"
      "cvt.rn.f16x2.e4m3x2 %0, low;\n"
      "cvt.rn.f16x2.e4m3x2 %1, high;\n"
      "}"
      : "=r"(halves.x), "=r"(halves.y)
      : "r"(word));
  return halves;
}

// Four floats as e4m3, rounded to nearest and saturating at 448. It needs Arch::float8 too.
__device__ inline uint32_t narrow_to_e4m3(float4 values) {
  uint32_t word;
  asm("{\n"
      ".reg .b16 low, high;\n"
      "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
      "mov.b32 %0, {low, high};\n"
      "}"
      : "=r"(word)
      : "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w));
  return word;
}

template <typename T>
__device__ inline void unpack(uint32_t word, float* values) {
  if constexpr (std::is_same_v<T, float>) {
    values[0] = __uint_as_float(word);
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    values[0] = __uint_as_float(word << 16);
    values[1] = __uint_as_float(word & 0xffff0000u);
  } else if constexpr (std::is_same_v<T, __nv_fp8_e4m3>) {
    const uint2 halves = widen_e4m3(word);
    unpack<__half>(halves.x, values);
    unpack<__half>(halves.y, values + 2);
  } else {
    values[0] = __half2float(__ushort_as_half(word));
    values[1] = __half2float(__ushort_as_half(word >> 16));
  }
}

// Rounds to nearest.
template <typename T>
__device__ inline uint32_t pack(const float* values) {
  if constexpr (std::is_same_v<T, float>) {
    return __float_as_uint(values[0]);
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(values[0], values[1]);
    return reinterpret_cast<const uint32_t&>(pair);
  } else {
    const __half2 pair = __floats2half2_rn(values[0], values[1]);
    return reinterpret_cast<const uint32_t&>(pair);
  }
}

}  // namespace ebbtide
