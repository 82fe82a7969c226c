// Brings query rows of any dtype into the range of e4m3.
#pragma once

#include "attention/rows.cuh"

namespace ebbtide::attention {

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
      to_logit[half] = 1;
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
    // The exponent is chosen so that the largest value lands above 224, and at most at e4m3's 448.
    const int exponent = ((__float_as_int(quad_max(largest)) + 0x1fffff) >> 23) - 127 - 8;
    const float gain = __int_as_float((127 - exponent) << 23);
    to_logit[half] = work.logit_scale * __int_as_float((127 + exponent) << 23);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) take(half, step, times(columns(step), gain));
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
