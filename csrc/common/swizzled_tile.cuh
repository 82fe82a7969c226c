// A matrix of bytes in shared memory, laid out as TMA and WGMMA swizzle it: in blocks of at most
// 128 columns, whose 16-byte chunks are permuted so that eight rows use every bank.
#pragma once

#include <cstdint>

namespace ebbtide {

template <int Height, int Width>
struct SwizzledTile {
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

  // Moves a swizzled address down by `rows`, a multiple of 8, and right by `chunks`, which must
  // share no bit with the index of the address's own chunk.
  __device__ static constexpr uint32_t moved(uint32_t address, uint32_t rows, uint32_t chunks) {
    return (address ^ chunks % kBlockChunks * 16) +
           (chunks / kBlockChunks * Height + rows) * kBlockWidth;
  }
};

template <typename Shared>
__device__ inline Shared& aligned_dynamic_shared() {
  extern __shared__ __align__(1024) char aligned_bytes[];
  return *reinterpret_cast<Shared*>(aligned_bytes);
}

}  // namespace ebbtide
