// A matrix of bytes in shared memory, laid out as TMA and WGMMA swizzle it: in blocks of at most
// 128 columns, whose 16-byte chunks are permuted so that eight rows use every bank.
#pragma once

#include <cstdint>

#include "attention/geometry.h"

namespace ebbtide::attention {

template <int Height, int Width>
struct Tile {
  static constexpr int kHeight = Height;
  static constexpr int kBlockWidth = Width < 128 ? Width : 128;
  static constexpr int kBlockChunks = kBlockWidth / 16;
  static constexpr int kBlocks = Width / kBlockWidth;
  static_assert(Height % 16 == 0 && (kBlockWidth == 64 || kBlockWidth == 128));

  alignas(1024) char bytes[Height * Width];

  __device__ static constexpr uint32_t offset(uint32_t row, uint32_t chunk) {
    const uint32_t plain = row * kBlockWidth + chunk % kBlockChunks * 16;
    return chunk / kBlockChunks * Height * kBlockWidth + (plain ^ plain / 128 % kBlockChunks * 16);
  }

  // An address moved down by a multiple of 8 rows and right by `chunks`, which shares no bit with
  // the address's own chunk.
  __device__ static constexpr uint32_t moved(uint32_t address, uint32_t rows, uint32_t chunks) {
    return (address ^ chunks % kBlockChunks * 16) +
           (chunks / kBlockChunks * Height + rows) * kBlockWidth;
  }
};

// A transposing ldmatrix takes bytes in pairs, so each word has two rows of two columns. This gives
// the even or the odd column of two such words.
__device__ inline uint32_t column_of_pairs(uint32_t first, uint32_t second, bool odd) {
  return __byte_perm(first, second, odd ? 0x7531 : 0x6420);
}

// Keeps the lane's two rows of such a word, in a matrix that starts at `first`, if they are `kept`.
__device__ inline uint32_t mask_of_pair(Range kept, int first) {
  const int row = first + threadIdx.x % 4 * 2;
  return (kept.holds(row) ? 0xffffu : 0) | (kept.holds(row + 1) ? 0xffff0000u : 0);
}

template <typename Shared>
__device__ inline Shared& shared_tiles() {
  extern __shared__ __align__(1024) char aligned_bytes[];
  return *reinterpret_cast<Shared*>(aligned_bytes);
}

}  // namespace ebbtide::attention
