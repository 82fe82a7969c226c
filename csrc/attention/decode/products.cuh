// A warpgroup's product of a tile of keys or values with panels of fp16 rows.
//
// The tile is the MMA's A operand, from registers. So each e4m3 value is widened once, whatever the
// number of rows, and the sums are true fp32. Without WGMMA, each warp does its part by mma.sync.
#pragma once

#include "attention/decode/shared.cuh"
#include "common/mma.cuh"

namespace ebbtide::attention {

// A thread's share of 64 keys or columns by N rows. Element 4 * j + i belongs to row
// 8 * j + 2 * (lane % 4) + i % 2, and to the warp's key or column lane / 4 + 8 * (i / 2).
template <int N>
using BlockSums = float[N / 2];

template <int N>
__device__ inline void multiply_panel(BlockSums<N>& sums, const Widened& a, const Panel<N>* panels,
                                      int index, bool add) {
  if constexpr (kHasWarpgroupMma) {
    const auto b = wgmma::Matrix<128>::at(ptx::shared_address(panels)) + index * sizeof(Panel<N>);
    wgmma::mma_16bit<__half, N>(sums, a.words, wgmma::Panel{b.location}, add);
  } else {
    const uint32_t* words = &panels[index].chunks[0][0][0].x + threadIdx.x % kWarpSize;
#pragma unroll
    for (int j = 0; j < N / 8; ++j) {
      if (!add) sums[4 * j] = sums[4 * j + 1] = sums[4 * j + 2] = sums[4 * j + 3] = 0;
      ptx::mma_f16(sums + 4 * j, a.words, {words[64 * j], words[64 * j + kWarpSize]});
    }
  }
}

// `load(words, block, panel)` gets a lane's bytes for two panels, and `widen` makes an operand of
// one panel's two words. `loaded()` is called once the tile has been read. The loads run up to
// `Ahead` in front, and each `Batch` of them is widened while the one before it is multiplied.
template <int Ahead, int Batch, int N, int Blocks, int Panels, typename Load, typename Widen,
          typename Loaded>
__device__ inline void multiply_tile(BlockSums<N> (&sums)[Blocks], const Panel<N> (&panels)[Panels],
                                     bool add, Load load, Widen widen, Loaded loaded) {
  constexpr int kLoads = Blocks * Panels / 2;
  uint32_t words[kLoads][4];
  const auto load_range = [&](int first, int end) {
#pragma unroll
    for (int i = first; i < end && i < kLoads; ++i) {
      load(words[i], i % Blocks, i / Blocks * 2);
      if (i == kLoads - 1) loaded();
    }
  };
  load_range(0, Ahead);
#pragma unroll
  for (int first = 0; first < kLoads; first += Batch) {
    if constexpr (kHasWarpgroupMma) wgmma::wait<1>();
    Widened operands[Batch][2];
#pragma unroll
    for (int i = 0; i < 2 * Batch; ++i) {
      const uint32_t* two = words[first + i / 2] + i % 2 * 2;
      operands[i / 2][i % 2] = widen(two[0], two[1]);
      wgmma::fence_operand(operands[i / 2][i % 2].words);
    }
    load_range(first + Ahead, first + Ahead + Batch);
    if constexpr (kHasWarpgroupMma) wgmma::fence();
#pragma unroll
    for (int i = 0; i < 2 * Batch; ++i) {
      const int index = first + i % Batch, panel = index / Blocks * 2 + i / Batch;
      multiply_panel<N>(sums[index % Blocks], operands[i % Batch][i / Batch], panels, panel,
                        add || panel > 0);
    }
    if constexpr (kHasWarpgroupMma) wgmma::commit();
  }
  if constexpr (kHasWarpgroupMma) wgmma::wait<0>();
#pragma unroll
  for (auto& block : sums) wgmma::fence_operand(block);
}

}  // namespace ebbtide::attention
