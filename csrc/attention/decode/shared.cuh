// The decode kernel's shared memory: a ring of stages that the loader fills and the others read.
// Each piece of work takes one stage for its queries, and then one for each tile of keys.
#pragma once

#include "attention/decode/schedule.cuh"
#include "attention/tile.cuh"

namespace ebbtide::attention {

constexpr int kStages = 3;  // more only lengthens memory's queues

template <int D>
using DecodeKeys = Tile<decode_keys(D), D>;

// Eight of each warp's rows by up to 128 columns, on their way to being added up.
template <int D>
struct Exchange {
  static constexpr int kColumns = lesser(D, 128);
  float4 values[kDecodeWarps][8][kColumns / 4];

  // Rows start in different banks.
  __device__ float4& quad(int warp, int row, int index) {
    return values[warp][row][index ^ (row & 6)];
  }
};

template <int D>
union Stage {
  struct {
    DecodeKeys<D> k, v;
  } tiles;
  char queries[kDecodeWarps * warp_rows(D)][2 * D];
  Exchange<D> exchange;  // in the last tile's stage, once that is done

  // Rows are rotated so that they start in different banks.
  __device__ char* query(int row, int byte) { return &queries[row][(byte + 32 * row) % (2 * D)]; }
};

template <int D>
struct DecodeShared {
  ptx::BulkCopies filled[kStages], freed[kStages];
  DecodeWork works[kStages];      // beside their queries; one with no tiles ends the kernel
  float2 stats[kDecodeWarps][8];  // of the rows being exchanged
  DecodeSchedule<D>::Shared schedule;
  Stage<D> stages[kStages];
  static_assert(sizeof(Stage<D>) == kDecodeTileBytes);
};

struct RingPosition {
  int stage = 0, lap = 0;

  __device__ void advance() {
    if (++stage == kStages) stage = 0, ++lap;
  }
};

}  // namespace ebbtide::attention
