// The decode kernel's shared memory.
#pragma once

#include "attention/rings.cuh"
#include "attention/rows.cuh"
#include "common/wgmma.cuh"

namespace ebbtide::attention {

// In the producer warpgroup, one warp loads and three stage the queries. The first of those also
// schedules the work.
constexpr int kStagingWarps = wgmma::kThreads / kWarpSize - 1;

// Sixteen fp16 columns of `N` rows, as a wgmma::Panel.
template <int N>
struct alignas(128) Panel {
  uint4 chunks[N / 8][2][8];

  __device__ uint4& chunk(uint32_t row, uint32_t half) { return chunks[row / 8][half][row % 8]; }
};

template <int D, int N>
struct Queries {
  // A panel's columns are in the order in which a lane widens a key's: 0 1 4 5 ... 2 3 6 7 ...
  Panel<N> panels[D / 16];
  Range seen[N];
  float to_logit[N];  // positive, since the panels take the scale's sign
};

// A value for each row from each warp of a consumer.
template <int N>
using WarpValues = float[4][N];

// What passes between a consumer's warps and the threads that keep its rows' references.
template <int N>
struct alignas(16) RowNotes {
  WarpValues<N> tops, totals;  // a tile's largest score, and the sum of all probabilities
  float2 terms[N];             // a probability is exp2(score * x - y)
  float factor[N];             // for the row's sums: after a rescale, and at the end
  float handed_factor[N];      // at the end, for the other consumer's sums
  char* target[N];
};

// One consumer's results for a work, as it hands them to the other.
template <int D, int N>
struct Handover {
  float4 sums[D / 64][N / 8][wgmma::kThreads];
  WarpValues<N> totals;
  float reference[N];
};

// Targets without WGMMA may have less than half of Hopper's shared memory.
template <int D, int N, bool HasWgmma = kHasWarpgroupMma>
struct DecodeShared {
  using KeyTile = Tile<decode_keys(D), D>;
  static constexpr int kConsumers = HasWgmma ? 2 : 1;
  static constexpr int kThreads = (1 + kConsumers) * wgmma::kThreads;
  static constexpr int kRingBytes = HasWgmma ? 64 << 10 : 32 << 10;
  static constexpr int kStages = kRingBytes / sizeof(KeyTile);
  // 64 KiB of keys and values fill the memory's bandwidth, and more only delay every other load.
  static constexpr int kTilesInFlight = lesser((32 << 10) / sizeof(KeyTile), kStages);
  static constexpr int kQueryStages = !HasWgmma || N > 32 ? 1 : N * D <= 16 * 256 ? 4 : 2;

  KeyTile k[kStages], v[kStages];
  Queries<D, N> queries[kQueryStages];
  Panel<N> probabilities[kConsumers][KeyTile::kHeight / 16];
  RowNotes<N> notes[kConsumers];
  std::conditional_t<HasWgmma, Handover<D, N>, char> handover;
  Pipeline<kStages> k_ring, v_ring;
  Pipeline<kQueryStages> query_ring;
  Pipeline<1> handover_ring;
  WorkRing<8> works;

  // Each of four warps calls this, since a warp makes only one mbarrier at a time.
  __device__ void init(int warp, int copy_arrivals) {
    if (warp < 2) (warp ? v_ring : k_ring).init(copy_arrivals, wgmma::kThreads);
    if (warp == 2) works.ring.init(1, kThreads);
    if (warp < 3) return;
    query_ring.init(kStagingWarps * kWarpSize, kConsumers * wgmma::kThreads);
    handover_ring.init(wgmma::kThreads, wgmma::kThreads);
  }
};

}  // namespace ebbtide::attention
