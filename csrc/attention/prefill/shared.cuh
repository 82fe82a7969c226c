// The prefill kernel's shared memory, and the mbarriers that pass its buffers between warps.
#pragma once

#include "attention/params.h"
#include "attention/tile.cuh"
#include "common/ptx.cuh"
#include "common/wgmma.cuh"

namespace ebbtide::attention {

// In the producer warpgroup, one warp loads and three transpose V. The other warpgroups consume.
constexpr int kTransposerWarps = wgmma::kThreads / kWarpSize - 1;

// The full and empty mbarriers of a ring of buffers. Producers and consumers each count the buffers
// that they have used, and pass that count as `n`.
template <int Stages>
struct Pipeline {
  static_assert((Stages & (Stages - 1)) == 0);
  ptx::Mbarrier full[Stages], empty[Stages];

  __device__ void init(int writers, int readers) {
    for (int stage = 0; stage < Stages; ++stage) {
      full[stage].init(writers), empty[stage].init(readers);
    }
  }

  __device__ ptx::Mbarrier& full_barrier(uint32_t n) { return full[n % Stages]; }
  __device__ void wait_until_full(uint32_t n) { full_barrier(n).wait(n / Stages); }
  __device__ void free(uint32_t n) { empty[n % Stages].arrive(); }
  // The phase before an mbarrier's first counts as complete, so a new buffer is free at once.
  __device__ void wait_until_free(uint32_t n) { empty[n % Stages].wait(n / Stages - 1); }
};

template <int D>
struct PrefillShared {
  static constexpr int kConsumers = prefill_consumers(D);
  static constexpr int kThreads = (1 + kConsumers) * wgmma::kThreads;
  static constexpr int kStages = D == 256 ? 2 : 4;
  static constexpr int kWorkStages = 2;
  using QueryTile = Tile<kConsumerRows, D>;
  using KeyTile = Tile<kPrefillKeys, D>;
  using TransposedTile = Tile<D, kPrefillKeys>;

  QueryTile q[kConsumers];
  KeyTile k[kStages], v[kStages];
  TransposedTile transposed[kStages];  // V, as 8-bit WGMMA can't transpose an operand
  Work work[kWorkStages];              // one with no tiles ends the kernel
  Pipeline<kStages> k_ring, v_ring, transposed_ring;
  Pipeline<kWorkStages> work_ring;

  __device__ void init() {
    constexpr int kTransposers = kTransposerWarps * kWarpSize;
    constexpr int kConsumerWarps = kConsumers * wgmma::kThreads / kWarpSize;
    k_ring.init(1, kConsumerWarps);
    v_ring.init(1, kTransposers);
    transposed_ring.init(kTransposers, kConsumerWarps);
    work_ring.init(1, kThreads - kWarpSize);
  }

  // Every thread outside the loading warp calls `run(work)` for each of the CTA's work items.
  template <typename Run>
  __device__ void for_each_work(Run run) {
    for (uint32_t n = 0;; ++n) {
      work_ring.wait_until_full(n);
      if (work[n % kWorkStages].tiles == 0) return;
      run(work[n % kWorkStages]);
      work_ring.free(n);
    }
  }
};

}  // namespace ebbtide::attention
