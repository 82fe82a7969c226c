// A chunk's solve with fp32's range, for a warp whose residuals don't suit fp16.
//
// U = R + U N' is worked out by forward substitution in TF32, from the overlaps N themselves: their
// inverse in fp16 has lost whatever decayed below 2^-24. It takes several times as long as a chunk.
#pragma once

#include "delta/prefill/chunk/shared.cuh"

namespace ebbtide::delta::chunk {

using Sums = float[kSums];

// Whether the warp's residuals, rounded to fp16, have overflowed, or a token's are too small: for
// fp16, or beside the others, which reach it through the rounded inverse. A token is in eight
// lanes.
template <int Blocks>
__device__ inline bool needs_wide_solve(const Fragment (&residuals)[Blocks],
                                        bool inverse_overflowed, bool small_ones_matter) {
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

// sums += a b'. The summed axis is taken in the order in which lanes hold it. The tensor cores
// truncate, and that bias would compound from token to token, so half a last place is added.
__device__ inline void add_wide_product(Sums& sums, const Sums& a, const Sums& b) {
  constexpr auto round = [](float x) { return __uint_as_float(__float_as_uint(x) + 0x1000); };
  auto& halves = reinterpret_cast<float (&)[2][4]>(sums);
#pragma unroll
  for (int i = 0; i < kSums; i += 4) {
    const float left[4] = {round(a[i]), round(a[i + 2]), round(a[i + 1]), round(a[i + 3])};
    ptx::mma_tf32(halves[0], left, {round(b[i]), round(b[i + 1])});
    ptx::mma_tf32(halves[1], left, {round(b[i + 2]), round(b[i + 3])});
  }
}

// A block of N, which is zero from the diagonal up. GDN's is made again from the keys.
template <int Halves>
__device__ inline void find_overlaps(Sums& overlaps, HeadGateStage<Halves>& stage, int row,
                                     int column) {
  float kk[2][4] = {};
#pragma unroll 1
  for (int step = 0; step < kKeySteps; ++step) {
    Fragment later, earlier;
    load_rows(later, stage.k, row, step), load_rows(earlier, stage.k, column, step);
    add_product_of_rows(kk, later, earlier);
  }
  const RowValues later = stage.log_decay.rows(row), k_scale = stage.k_scale.rows(row);
  const ColumnValues earlier = stage.log_decay.columns(column),
                     scale = stage.column_scale.columns(column);
#pragma unroll
  for (int i = 0; i < kSums; ++i) {
    const float weight = ptx::exp2(later[i] - earlier[i]) * scale[i];
    overlaps[i] =
        row > column || row_of(i) > column_of(i) ? -k_scale[i] * kk[i / 4][i % 4] * weight : 0.f;
  }
}

template <int Halves, typename Gate>
__device__ inline void find_overlaps(Sums& overlaps, ChannelGateStage<Halves, Gate>& stage, int,
                                     int) {
  Fragment words;
  stage.overlaps.load(words);
  widen<Bf16>(overlaps, words);
}

// From residuals to updates, in place.
template <typename Stage, int Blocks>
__device__ inline void solve_wide(Sums (&residuals)[Blocks], Stage& stage) {
#pragma unroll
  for (int row = 0; row < Blocks; ++row) {
    Sums overlaps;
#pragma unroll
    for (int column = 0; column <= row; ++column) {
      find_overlaps(overlaps, stage, row, column);
      if (column < row) add_wide_product(residuals[row], residuals[column], overlaps);
    }
#pragma unroll 1
    for (int token = 0; token < kBlock - 1; ++token) {
      Sums solved;
#pragma unroll
      for (int i = 0; i < kSums; ++i) solved[i] = column_of(i) == token ? residuals[row][i] : 0.f;
      add_wide_product(residuals[row], solved, overlaps);
    }
  }
}

}  // namespace ebbtide::delta::chunk
