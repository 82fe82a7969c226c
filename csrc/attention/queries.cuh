// Brings query rows of any dtype into the range of e4m3.
#pragma once

#include "attention/rows.cuh"

namespace ebbtide::attention {

// The power of two that brings a row's largest value above 224, and to at most e4m3's 448. That
// changes no e4m3 value, and lets fp16 hold a bf16 one.
struct Gain {
  int exponent = 0;

  __device__ static Gain for_largest(float largest) {
    return {127 + 8 - ((__float_as_int(fmaxf(largest, 0x1p-64f)) + 0x1fffff) >> 23)};
  }

  __device__ float factor() const { return __int_as_float((127 + exponent) << 23); }
  __device__ float inverse() const { return __int_as_float((127 - exponent) << 23); }
};

// The larger magnitude in each half of two words of fp16 or bf16. A NaN counts for nothing.
template <typename T>
__device__ inline uint32_t larger_magnitudes(uint32_t a, uint32_t b) {
  using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;
  const Pair larger = __hmax2(__habs2(reinterpret_cast<Pair&>(a)), __habs2(reinterpret_cast<Pair&>(b)));
  return reinterpret_cast<const uint32_t&>(larger);
}

template <typename T>
__device__ inline float larger_half(uint32_t word) {
  float values[2];
  unpack<T>(word, values);
  return fmaxf(values[0], values[1]);
}

// Reads a lane's share of `row`, and of `row + 8` if there are two halves: four columns of every
// 16. Each row is scaled by the power of two that fills e4m3's range. That changes no e4m3 value,
// and lets fp16 hold a bf16 one.
//
// `reader(row)(words, byte)` loads from a row, and `take(half, step, values)` gets the columns.
// `to_logit` gets what turns a row's product with a key into a logit.
template <int D, typename T, int Halves, typename Reader, typename Take>
__device__ inline void read_queries_as(const Work& work, int row, float (&to_logit)[Halves],
                                       Reader reader, Take take) {
  constexpr int kSteps = D / 16, kWords = sizeof(T);
  uint32_t words[Halves][kSteps][kWords] = {};
#pragma unroll
  for (int half = 0; half < Halves; ++half) {
    if (row + 8 * half >= work.rows.count) continue;
    const auto load = reader(row + 8 * half);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      load(words[half][step], (16 * step + threadIdx.x % 4 * 4) * sizeof(T));
    }
  }
#pragma unroll
  for (int half = 0; half < Halves; ++half) {
    if (row / 8 * 8 + 8 * half >= work.rows.count) {  // every row of the warp is past the end
      to_logit[half] = 0x1p-64f;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) take(half, step, float4{});
      continue;
    }
    const auto columns = [&](int step) {
      float v[4];
      unpack<T>(words[half][step][0], v);
      if constexpr (kWords == 2) unpack<T>(words[half][step][1], v + 2);
      return float4{v[0], v[1], v[2], v[3]};
    };
    float largest = 0x1p-64f;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const float4 v = columns(step);
      largest = fmaxf(largest, fmaxf(fmaxf(fabsf(v.x), fabsf(v.y)), fmaxf(fabsf(v.z), fabsf(v.w))));
    }
    const Gain gain = Gain::for_largest(quad_max(largest));
    to_logit[half] = work.logit_scale * gain.inverse();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) take(half, step, times(columns(step), gain.factor()));
  }
}

template <int D, int Halves, typename Reader, typename Take>
__device__ inline void read_queries(const Params& p, const Work& work, int row,
                                    float (&to_logit)[Halves], Reader reader, Take take) {
  if (p.q.dtype == DType::kBFloat16) {
    read_queries_as<D, __nv_bfloat16>(work, row, to_logit, reader, take);
  } else if (p.q.dtype == DType::kFloat16) {
    read_queries_as<D, __half>(work, row, to_logit, reader, take);
  } else {
    read_queries_as<D, __nv_fp8_e4m3>(work, row, to_logit, reader, take);
  }
}

}  // namespace ebbtide::attention
