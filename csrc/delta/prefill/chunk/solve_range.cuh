// Keeps a chunk's triangular solve accurate where a warp's residuals don't fit fp16.
#pragma once

#include "delta/prefill/chunk/tf32_solve.cuh"

namespace ebbtide::delta::chunk {

// Whether the fp16 solve would be inaccurate. It is if the inverse or the warp's fp16 residuals
// have overflowed. It also is if a token's residuals are too small, either for fp16 or next to
// those of the other tokens, which reach it through the rounded inverse. Eight lanes hold each
// token.
template <int Blocks>
__device__ inline bool is_beyond_fp16(const Fragment (&residuals)[Blocks], bool inverse_overflowed,
                                      bool small_ones_matter) {
  constexpr int kTokenLanes = 8;
  __half2 least, most;
#pragma unroll
  for (int i = 0; i < 2 * Blocks; ++i) {
    const uint32_t* rows = residuals[i / 2] + i % 2 * 2;
    const __half2 size = __hadd2(magnitudes(rows[0]), magnitudes(rows[1]));
    least = i ? __hmin2(least, size) : size, most = i ? __hmax2(most, size) : size;
  }
  constexpr unsigned kInfinity = 0x7c00;
  const unsigned own = inverse_overflowed ? kInfinity : __half_as_ushort(__hmax(most.x, most.y));
  const unsigned largest = __reduce_max_sync(kAllLanes, own);
  const __half2 grain = __float2half2_rn(0x1p-15f);
  const __half2 floor = __hfma2(__half2half2(__ushort_as_half(largest)), grain, grain);
  const unsigned small = __ballot_sync(kAllLanes, small_ones_matter && !__hbge2(least, floor));
  return (largest >= kInfinity) | (__popc(small) >= kTokenLanes);
}

// The power of two that is the unit in which the warp's largest residual is about 2^13.
template <int Blocks>
__device__ inline float unit_of(const Sums (&residuals)[Blocks]) {
  float own = 0x1p-113f;  // so that the unit and its reciprocal are normal numbers
#pragma unroll
  for (int i = 0; i < Blocks * kSums; ++i) own = fmaxf(own, fabsf(residuals[i / kSums][i % kSums]));
  constexpr unsigned kExponent = 0x7f800000;
  return 0x1p-13f * __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(own)) & kExponent);
}

// Turns the residuals into the updates, in place. Residuals that are all small or all large are
// rescaled for the fp16 inverse, which is several times faster than the TF32 solve.
template <typename Stage, int Blocks>
__device__ inline void solve_beyond_fp16(Sums (&residuals)[Blocks], Stage& stage,
                                         bool small_ones_matter) {
  const float unit = unit_of(residuals), scale = ptx::reciprocal(unit);
  Fragment scaled[Blocks];
#pragma unroll
  for (int j = 0; j < Blocks; ++j)
    round_to<__half>(scaled[j], [&](int i) { return scale * residuals[j][i]; });
  if (is_beyond_fp16(scaled, stage.operands.solve_overflowed || isinf(unit), small_ones_matter)) {
    return solve_in_tf32(residuals, stage);
  }
#pragma unroll
  for (int row = 0; row < Blocks; ++row) {
    float sums[2][4] = {};
#pragma unroll
    for (int column = 0; column <= row; ++column) {
      Fragment inverse;
      stage.operands.solve.at(row, column).load(inverse);
      ptx::mma_f16(sums[0], scaled[column], {inverse[0], inverse[2]});
      ptx::mma_f16(sums[1], scaled[column], {inverse[1], inverse[3]});
    }
#pragma unroll
    for (int i = 0; i < kSums; ++i) residuals[row][i] = unit * sums[i / 4][i % 4];
  }
}

}  // namespace ebbtide::delta::chunk
