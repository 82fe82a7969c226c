// The prefill kernel's shared memory, and the mbarriers that pass its buffers between warps.
#pragma once

#include "attention/rings.cuh"
#include "common/wgmma.cuh"

namespace ebbtide::attention {

// In the producer warpgroup, one warp loads and three transpose V. The other warpgroups consume.
constexpr int kTransposerWarps = wgmma::kThreads / kWarpSize - 1;

template <int D, int Consumers>
struct PrefillShared {
  static constexpr int kConsumers = Consumers;
  static constexpr int kThreads = (1 + kConsumers) * wgmma::kThreads;
  static constexpr int kStages = D == 256 ? 2 : 4;
  static constexpr int kTilesInFlight = D == 128 ? 2 : kStages;  // as in decode
  using QueryTile = Tile<kConsumerRows, D>;
  using KeyTile = Tile<kPrefillKeys, D>;
  using TransposedTile = Tile<D, kPrefillKeys>;

  QueryTile q[kConsumers];
  KeyTile k[kStages], v[kStages];
  TransposedTile transposed[kStages];  // V, as 8-bit WGMMA can't transpose an operand
  Pipeline<kStages> k_ring, v_ring, transposed_ring;
  WorkRing<2> works;

  // Every warp calls this, since a warp makes only one mbarrier at a time.
  __device__ void init(int warp) {
    constexpr int kTransposers = kTransposerWarps * kWarpSize;
    constexpr int kReaders = kConsumers * wgmma::kThreads / kWarpSize;
    if (warp == 0) k_ring.init(1, kReaders);
    if (warp == 1) v_ring.init(1, kTransposers);
    if (warp == 2) transposed_ring.init(kTransposers, kReaders);
    if (warp == 3) works.ring.init(1, kThreads - kWarpSize);
  }
};

}  // namespace ebbtide::attention
