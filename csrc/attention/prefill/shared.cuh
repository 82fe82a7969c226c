// The prefill kernel's shared memory, and the mbarriers that pass its buffers between warps.
#pragma once

#include "attention/rings.cuh"
#include "common/wgmma.cuh"

namespace ebbtide::attention {

// In the producer warpgroup, one warp loads and three transpose V. The other warpgroups consume.
constexpr int kTransposerWarps = wgmma::kThreads / kWarpSize - 1;

template <int D>
struct PrefillShared {
  static constexpr int kConsumers = prefill_consumers(D);
  static constexpr int kThreads = (1 + kConsumers) * wgmma::kThreads;
  static constexpr int kStages = D == 256 ? 2 : 4;
  static constexpr bool kLoadsInPairs = false;
  using QueryTile = Tile<kConsumerRows, D>;
  using KeyTile = Tile<kPrefillKeys, D>;
  using TransposedTile = Tile<D, kPrefillKeys>;

  QueryTile q[kConsumers];
  KeyTile k[kStages], v[kStages];
  TransposedTile transposed[kStages];  // V, as 8-bit WGMMA can't transpose an operand
  Pipeline<kStages> k_ring, v_ring, transposed_ring;
  WorkRing<2> works;

  // All of one warp calls this.
  __device__ void init() {
    constexpr int kTransposers = kTransposerWarps * kWarpSize;
    constexpr int kConsumerWarps = kConsumers * wgmma::kThreads / kWarpSize;
    k_ring.init(1, kConsumerWarps);
    v_ring.init(1, kTransposers);
    transposed_ring.init(kTransposers, kConsumerWarps);
    works.ring.init(1, kThreads - kWarpSize);
  }
};

}  // namespace ebbtide::attention
