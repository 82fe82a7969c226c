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

// Starts the product, which finish_products() ends. `load(words, block, panel)` gets a lane's bytes
// for two panels, well in advance, and `widen` makes an operand of one panel's two words.
// `await_panels()` is called before the first is read.
//
// The tile may be freed on return, and no sooner: an arrival can overtake loads that nothing has
// waited for, and TMA would then overwrite what they read.
template <int N, int Blocks, int Panels, typename Load, typename Widen, typename Await>
__device__ inline void multiply_tile(BlockSums<N> (&sums)[Blocks], const Panel<N> (&panels)[Panels],
                                     bool add, Load load, Widen widen, Await await_panels) {
  constexpr int kLoads = Blocks * Panels / 2, kAhead = 8;
  constexpr int kInFlight = N <= 32 ? 3 : 1;  // earlier pairs of WGMMAs, which hold their operands
  uint32_t words[kLoads][4];
  const auto start_load = [&](int i) {
    if (i < kLoads) load(words[i], i % Blocks, i / Blocks * 2);
  };
#pragma unroll
  for (int i = 0; i < kAhead; ++i) start_load(i);
  await_panels();
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    if constexpr (kHasWarpgroupMma) wgmma::wait<kInFlight>();
    Widened operands[2] = {widen(words[i][0], words[i][1]), widen(words[i][2], words[i][3])};
    wgmma::fence_operand(operands[0].words), wgmma::fence_operand(operands[1].words);
    start_load(i + kAhead);
    if constexpr (kHasWarpgroupMma) wgmma::fence();
    const int panel = i / Blocks * 2;
    multiply_panel<N>(sums[i % Blocks], operands[0], panels, panel, add || panel > 0);
    multiply_panel<N>(sums[i % Blocks], operands[1], panels, panel + 1, true);
    if constexpr (kHasWarpgroupMma) wgmma::commit();
  }
}

template <int Blocks, int Count>
__device__ inline void finish_products(float (&sums)[Blocks][Count]) {
  if constexpr (kHasWarpgroupMma) wgmma::wait<0>();
#pragma unroll
  for (auto& block : sums) wgmma::fence_operand(block);
}

}  // namespace ebbtide::attention
