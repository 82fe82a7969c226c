// The prefill kernel's shared memory, and the barriers by which its warps hand it on.
#pragma once

#include "attention/params.h"
#include "attention/tile.cuh"
#include "common/ptx.cuh"
#include "common/wgmma.cuh"

namespace ebbtide::attention {

// One warpgroup produces: a warp loads and three transpose V. The others consume.
constexpr int kTransposerWarps = wgmma::kThreads / kWarpSize - 1;

// The barriers of a ring of buffers, which its users go round by a count of their own.
template <int Stages>
struct Handoff {
  static_assert((Stages & (Stages - 1)) == 0);
  ptx::BulkCopies filled[Stages], freed[Stages];

  __device__ void open(int writers, int readers) {
    for (int stage = 0; stage < Stages; ++stage) {
      filled[stage].open(writers), freed[stage].open(readers);
    }
  }

  __device__ ptx::BulkCopies& filling(uint32_t n) { return filled[n % Stages]; }
  __device__ void wait_until_filled(uint32_t n) { filling(n).wait(n / Stages); }
  __device__ void free(uint32_t n) { freed[n % Stages].arrive(); }
  // The batch before a barrier's first counts as complete.
  __device__ void wait_until_free(uint32_t n) { freed[n % Stages].wait(n / Stages - 1); }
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
  Handoff<kStages> k_ring, v_ring, transposed_ring;
  Handoff<kWorkStages> work_ring;

  __device__ void open() {
    constexpr int kTransposers = kTransposerWarps * kWarpSize;
    constexpr int kConsumerWarps = kConsumers * wgmma::kThreads / kWarpSize;
    k_ring.open(1, kConsumerWarps);
    v_ring.open(1, kTransposers);
    transposed_ring.open(kTransposers, kConsumerWarps);
    work_ring.open(1, kThreads - kWarpSize);
  }

  // Every thread but the loader's calls `run(work)` for each piece of the CTA's work.
  template <typename Run>
  __device__ void for_each_work(Run run) {
    for (uint32_t n = 0;; ++n) {
      work_ring.wait_until_filled(n);
      if (work[n % kWorkStages].tiles == 0) return;
      run(work[n % kWorkStages]);
      work_ring.free(n);
    }
  }
};

}  // namespace ebbtide::attention
