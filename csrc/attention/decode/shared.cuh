// The decode kernel's shared memory: a ring of stages that the loading warp fills and the others
// read. Each work item takes one stage for its queries, and then one for each tile of keys.
#pragma once

#include "attention/decode/schedule.cuh"
#include "attention/tile.cuh"

namespace ebbtide::attention {

constexpr int kStages = 3;  // a deeper ring only lengthens the memory system's queues

template <int D>
using DecodeKeys = Tile<decode_keys(D), D>;

// The buffer through which warps merge their results: eight rows of each, by up to 128 columns.
template <int D>
struct Exchange {
  static constexpr int kColumns = lesser(D, 128);
  float4 values[kDecodeWarps][8][kColumns / 4];

  // The index is swizzled so that rows start in different banks.
  __device__ float4& vec(int warp, int row, int index) {
    return values[warp][row][index ^ (row & 6)];
  }
};

template <int D>
union Stage {
  struct {
    DecodeKeys<D> k, v;
  } tiles;
  char queries[kDecodeWarps * warp_rows(D)][2 * D];
  Exchange<D> exchange;  // reuses the last tile's stage once that has been read

  // Rows are rotated so that they start in different banks.
  __device__ char* query(int row, int byte) { return &queries[row][(byte + 32 * row) % (2 * D)]; }
};

template <int D>
struct DecodeShared {
  ptx::Mbarrier full[kStages], empty[kStages];
  // A work item is stored at the index of its queries' stage. One with no tiles ends the kernel.
  DecodeWork works[kStages];
  float2 stats[kDecodeWarps][8];  // the softmax statistics of the rows in the exchange
  DecodeSchedule<D>::Shared schedule;
  Stage<D> stages[kStages];
  static_assert(sizeof(Stage<D>) == kDecodeTileBytes);
};

struct RingPosition {
  int stage = 0, phase = 0;

  __device__ void advance() {
    if (++stage == kStages) stage = 0, ++phase;
  }
};

}  // namespace ebbtide::attention
