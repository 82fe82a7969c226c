// Tiles of e4m3 values in shared memory, and the fragments that are read from them.
#pragma once

#include <cstdint>

#include "attention/geometry.h"
#include "common/packed.cuh"
#include "common/swizzled_tile.cuh"

namespace ebbtide::attention {

template <int Height, int Width>
using Tile = SwizzledTile<Height, Width>;

// Values of keys outside `kept` become zeros, since an unused slot may hold NaN. A warp clears only
// the columns that it will read: every `warps`th chunk, from the `warp`th.
template <typename KeyTile>
__device__ void clear_values(KeyTile& tile, Range kept, int warp, int warps) {
#pragma unroll 1
  for (int key = threadIdx.x % kWarpSize; key < KeyTile::kHeight; key += kWarpSize) {
    if (kept.holds(key)) continue;
#pragma unroll 1
    for (int chunk = warp; chunk < KeyTile::kBlocks * KeyTile::kBlockChunks; chunk += warps) {
      *reinterpret_cast<uint4*>(tile.bytes + KeyTile::offset(key, chunk)) = {};
    }
  }
  __syncwarp();
}

// An MMA's A operand in fp16, from a lane's four e4m3 bytes of its upper and its lower row.
struct Widened {
  uint32_t words[4];

  __device__ Widened(uint32_t upper, uint32_t lower) {
    const uint2 a = widen_e4m3(upper), b = widen_e4m3(lower);
    words[0] = a.x, words[1] = b.x, words[2] = a.y, words[3] = b.y;
  }
};

// A transposing ldmatrix moves bytes in pairs, so each word that it loads has two rows of two
// columns. This gives the even or the odd column of two such words.
__device__ inline uint32_t column_of_pairs(uint32_t first, uint32_t second, bool odd) {
  return __byte_perm(first, second, odd ? 0x7531 : 0x6420);
}

}  // namespace ebbtide::attention
