// Scalars whose type is known at run time, activations, and warp reductions.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "common/ptx.cuh"
#include "common/view.h"

namespace ebbtide {

constexpr unsigned kAllLanes = 0xffffffffu;
constexpr float kLog2e = 1.4426950408889634f;

// An fp32, bf16 or fp16 value, or 0 if it is never fetched. Fetching and reading are separate
// steps, so that several loads can be in flight before the first conversion waits for one.
class Scalar {
 public:
  __device__ void fetch(const char* address, DType dtype) {
    if (dtype == DType::kFloat32) wide_ = ptx::load_u32(address);
    if (dtype != DType::kFloat32) narrow_ = ptx::load_u16(address);
  }

  __device__ float value(DType dtype) const {
    const float half = __half2float(__ushort_as_half(narrow_));
    return dtype == DType::kFloat16 ? half : __uint_as_float(wide_ | narrow_ << 16);
  }

  // Stores the bits that were fetched.
  __device__ void store(char* address, DType dtype) const {
    if (dtype == DType::kFloat32) *reinterpret_cast<uint32_t*>(address) = wide_;
    if (dtype != DType::kFloat32) *reinterpret_cast<uint16_t*>(address) = narrow_;
  }

  // Returns a copy that the compiler can't see through. It would otherwise hoist value() up to a
  // conditional fetch, and stall there on the load.
  __device__ Scalar opaque() const {
    Scalar same = *this;
    asm volatile("" : "+r"(same.narrow_)::"memory");
    return same;
  }

 private:
  uint32_t wide_ = 0;
  uint32_t narrow_ = 0;
};

// Rounds to nearest and stores as fp32, bf16 or fp16.
__device__ inline void store_float(char* address, DType dtype, float value) {
  const uint16_t bits = dtype == DType::kFloat16 ? __half_as_ushort(__float2half_rn(value))
                                                 : __bfloat16_as_ushort(__float2bfloat16_rn(value));
  if (dtype == DType::kFloat32) {
    *reinterpret_cast<float*>(address) = value;
  } else {
    *reinterpret_cast<uint16_t*>(address) = bits;
  }
}

// The same for several values, or as e4m3, saturating at 448.
template <int Count>
__device__ inline void store_outputs(char* address, int64_t stride, DType dtype,
                                     const float (&values)[Count]) {
  const auto store_as = [&]<typename T>() {
#pragma unroll
    for (int i = 0; i < Count; ++i) *reinterpret_cast<T*>(address + i * stride) = T(values[i]);
  };
  if (dtype == DType::kBFloat16) return store_as.template operator()<__nv_bfloat16>();
  if (dtype == DType::kFloat8) return store_as.template operator()<__nv_fp8_e4m3>();
  if (dtype == DType::kFloat16) return store_as.template operator()<__half>();
  store_as.template operator()<float>();
}

__device__ inline int load_index(const char* address) {
  return *reinterpret_cast<const int32_t*>(address);
}

__device__ inline float not_a_number() { return __int_as_float(0x7fffffff); }

__device__ inline float dot(float4 a, float4 b) {
  return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
}

__device__ inline float4 times(float4 a, float4 b) {
  return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w};
}

__device__ inline float4 times(float4 a, float b) { return {a.x * b, a.y * b, a.z * b, a.w * b}; }

__device__ inline float4 plus(float4 a, float4 b) {
  return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

__device__ inline float2 plus(float2 a, float2 b) { return {a.x + b.x, a.y + b.y}; }

__device__ inline float largest_magnitude(float4 x) {
  return fmaxf(fmaxf(fabsf(x.x), fabsf(x.y)), fmaxf(fabsf(x.z), fabsf(x.w)));
}

__device__ inline float sigmoid(float x) { return __fdividef(1.f, 1.f + __expf(-x)); }

// A sigmoid that flushes subnormal results to zero, which sigmoid() doesn't.
__device__ inline float fast_sigmoid(float x) {
  return ptx::reciprocal(1.f + ptx::exp2(-kLog2e * x));
}

template <float Sigmoid(float) = sigmoid>
__device__ inline float silu(float x) {
  return x * Sigmoid(x);
}

__device__ inline float softplus(float x) { return x > 20.f ? x : log1pf(expf(x)); }

// log2(1 + 2^x). For small 2^x, a series keeps the relative precision that a weak decay would lose
// in 1 + 2^x.
__device__ inline float softplus_in_base_2(float x) {
  const float power = ptx::exp2(-fabsf(x));
  const float series = power * (kLog2e + power * (-kLog2e / 2 + power * (kLog2e / 3)));
  return fmaxf(x, 0.f) + (power < 1.f / 64 ? series : ptx::log2(1.f + power));
}

__device__ inline float fast_softplus(float x) {
  return softplus_in_base_2(kLog2e * x) * (1 / kLog2e);
}

// exp(x), by a series near 0. A decay near 1 compounds over thousands of tokens, and so would the
// error in expf's last two bits. The `Fast` one flushes subnormal results to zero.
template <bool Fast = false>
__device__ inline float decay_from_log(float x) {
  const float series = 1.f + x * (1.f / 2 + x * (1.f / 6 + x * (1.f / 24)));
  return fabsf(x) < 1.f / 32 ? fmaf(x, series, 1.f) : Fast ? ptx::exp2(kLog2e * x) : expf(x);
}

// Tells the compiler that a value is the same in every lane, so that it needs no vector register.
__device__ inline uint32_t uniform(uint32_t value) { return __shfl_sync(kAllLanes, value, 0); }

// The warp's index in its CTA.
__device__ inline int warp_index() { return uniform(threadIdx.x / kWarpSize); }

// Sum over each aligned group of `Lanes` lanes, returned to all of them.
template <int Lanes = kWarpSize>
__device__ inline float warp_reduce_sum(float value) {
#pragma unroll
  for (int offset = Lanes / 2; offset > 0; offset /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, offset);
  }
  return value;
}

// The largest of the lanes' values, none of which may be negative.
__device__ inline float warp_max(float value) {
  return __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(value)));
}

__device__ inline float quad_max(float value) {
  value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, 1));
  return fmaxf(value, __shfl_xor_sync(kAllLanes, value, 2));
}

// Reduces `Count` values over each group of `Lanes` lanes, with about one shuffle for each value.
// The group splits into `Count` equal runs of lanes, of which the nth gets the sum of values[n].
template <int Lanes = kWarpSize, int Count>
__device__ inline float warp_reduce_scatter(float (&values)[Count]) {
  constexpr int kRun = Lanes / Count;
#pragma unroll
  for (int half = Count / 2; half > 0; half /= 2) {
    const bool upper = threadIdx.x & (kRun * half);
#pragma unroll
    for (int i = 0; i < half; ++i) {
      const float low = values[i], high = values[i + half];
      values[i] =
          (upper ? high : low) + __shfl_xor_sync(kAllLanes, upper ? low : high, kRun * half);
    }
  }
  return warp_reduce_sum<kRun>(values[0]);
}

}  // namespace ebbtide
