// A chunk's triangular solve with fp32's range, for residuals that no scale fits into fp16.
//
// U = R + U N' is worked out by forward substitution in TF32, from N itself, the scaled dot
// products of the keys. The fp16 inverse has lost whatever decayed below 2^-24. This solve takes
// several times as long as a whole chunk otherwise does.
#pragma once

#include "delta/prefill/chunk/shared.cuh"

namespace ebbtide::delta::chunk {

using Sums = float[kSums];

// sums += a b', with the summed axis in the order in which lanes hold it. The tensor cores truncate
// to TF32, and that bias would compound from token to token, so half an ulp is added first.
__device__ inline void add_tf32_product(Sums& sums, const Sums& a, const Sums& b) {
  constexpr auto round = [](float x) { return __uint_as_float(__float_as_uint(x) + 0x1000); };
  auto& halves = reinterpret_cast<float (&)[2][4]>(sums);
#pragma unroll
  for (int i = 0; i < kSums; i += 4) {
    const float left[4] = {round(a[i]), round(a[i + 2]), round(a[i + 1]), round(a[i + 3])};
    ptx::mma_tf32(halves[0], left, {round(b[i]), round(b[i + 1])});
    ptx::mma_tf32(halves[1], left, {round(b[i + 2]), round(b[i + 3])});
  }
}

// Gives a block of N, which is zero on and above the diagonal. GDN recomputes it from the keys.
template <int Halves>
__device__ inline void compute_key_dots(Sums& key_dots, HeadGateStage<Halves>& stage, int row,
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
    key_dots[i] =
        row > column || row_of(i) > column_of(i) ? -k_scale[i] * kk[i / 4][i % 4] * weight : 0.f;
  }
}

template <int Halves, typename Gate>
__device__ inline void compute_key_dots(Sums& key_dots, ChannelGateStage<Halves, Gate>& stage, int,
                                        int) {
  Fragment words;
  stage.key_dots.load(words);
  widen<Bf16>(key_dots, words);
}

// Turns the residuals R into the updates U, in place.
template <typename Stage, int Blocks>
__device__ inline void solve_in_tf32(Sums (&residuals)[Blocks], Stage& stage) {
#pragma unroll
  for (int row = 0; row < Blocks; ++row) {
    Sums key_dots;
#pragma unroll
    for (int column = 0; column <= row; ++column) {
      compute_key_dots(key_dots, stage, row, column);
      if (column < row) add_tf32_product(residuals[row], residuals[column], key_dots);
    }
#pragma unroll 1
    for (int token = 0; token < kBlock - 1; ++token) {
      Sums solved;
#pragma unroll
      for (int i = 0; i < kSums; ++i) solved[i] = column_of(i) == token ? residuals[row][i] : 0.f;
      add_tf32_product(residuals[row], solved, key_dots);
    }
  }
}

}  // namespace ebbtide::delta::chunk
