// The decode kernel's shared memory.
#pragma once

#include "attention/decode/schedule.cuh"
#include "attention/rings.cuh"

namespace ebbtide::attention {

// In the producer warpgroup, one warp loads and three stage the queries.
constexpr int kStagingWarps = wgmma::kThreads / kWarpSize - 1;

// Sixteen fp16 columns of `N` rows, as a wgmma::Panel.
template <int N>
struct alignas(128) Panel {
  uint4 chunks[N / 8][2][8];

  __device__ uint4& chunk(int row, int half) { return chunks[row / 8][half][row % 8]; }
};

template <int D, int N>
struct Queries {
  // A panel's columns are in the order in which a lane widens a key's: 0 1 4 5 ... 2 3 6 7 ...
  Panel<N> panels[D / 16];
  Range seen[N];
  float to_logit[N];
};

// What the thread that keeps a row's statistics tells the rest of the warpgroup.
template <int N>
struct alignas(16) RowNotes {
  float warp_tops[4][N];  // each warp's largest logit in the tile
  float reference[N];
  float factor[N];  // for the row's sums: after a rescale, and at the end
  char* target[N];
};

template <int D, int N>
struct DecodeShared {
  using KeyTile = Tile<decode_keys(D), D>;
  // Two CTAs' rings keep an SM's share of memory busy. Deeper ones only lengthen its queues.
  static constexpr int kStages = (32 << 10) / sizeof(KeyTile);
  static constexpr int kQueryStages = N * D <= 4096 ? 2 : 1;

  KeyTile k[kStages], v[kStages];
  Queries<D, N> queries[kQueryStages];
  Panel<N> probabilities[KeyTile::kHeight / 16];
  RowNotes<N> notes;
  Pipeline<kStages> k_ring, v_ring;
  Pipeline<kQueryStages> query_ring;
  WorkRing<4> works;
  DecodeSchedule<D, N>::Shared schedule;

  __device__ void init(int copy_arrivals) {
    k_ring.init(copy_arrivals, wgmma::kThreads), v_ring.init(copy_arrivals, wgmma::kThreads);
    query_ring.init(kStagingWarps * kWarpSize, wgmma::kThreads);
    works.ring.init(1, kDecodeThreads - kWarpSize);
  }
};

}  // namespace ebbtide::attention
