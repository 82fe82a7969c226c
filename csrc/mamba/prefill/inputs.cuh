// A warp's x for one chunk: from the staged rows, through the conv, into the products' layout.
#pragma once

#include "mamba/prefill/stages.cuh"

namespace ebbtide::mamba::prefill {

using Squares = Square[kHalves];  // a block's rows, for a chunk's tokens

// The lane's address for four matrices whose words are in the order of a square's pairs.
template <int Blocks>
__device__ inline uint32_t matrices_at(Rows<Blocks>& rows, int block, int row) {
  const int own = row + lane() / 16 * 8 + lane() % 8;
  return ptx::shared_address(&rows.own(own, block, lane() / 8 % 2));
}

template <typename T, int Blocks>
class Inputs {
 public:
  template <int Width>
  __device__ Inputs(const Work<T, Width>& work, const Share& share) {
#pragma unroll
    for (int i = 0; i < 2 * Blocks; ++i) {
      const auto place = share.place(work.p.sizes, own_warp() * Blocks + i / 2);
      const int row = place.row + i % 2 * 8 + lane() / 4;
#pragma unroll
      for (int tap = 0; tap < Taps::kCount; ++tap) {
        if (work.conv.weight)
          taps_[i / 2][i % 2].values[tap] = *work.tap(tap, place.head * work.p.sizes.dim + row);
      }
    }
  }

  // A lane's pair of tokens needs five inputs, which three loads at different rows bring.
  template <bool Convolves>
  __device__ void load(Squares& x, Rows<Blocks>& rows, int block) const {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      uint32_t own[4], previous[4], oldest[4];
      ptx::load_matrices_transposed(own, matrices_at(rows, block, 16 * half + kHistory));
      if constexpr (Convolves) {
        ptx::load_matrices_transposed(previous, matrices_at(rows, block, 16 * half + 2));
        ptx::load_matrices_transposed(oldest, matrices_at(rows, block, 16 * half));
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float* pair = x[half][i / 2] + i % 2 * 2;
        unpack<T>(own[i], pair);
        if constexpr (Convolves) {
          float u[4];
          unpack<T>(oldest[i], u), unpack<T>(previous[i], u + 2);
          const Taps& taps = taps_[block][i % 2];
          pair[1] = taps(u[1], u[2], u[3], pair[1]);
          pair[0] = taps(u[0], u[1], u[2], u[3]);
        }
      }
    }
  }

 private:
  Taps taps_[Blocks][2];  // for the lane's two rows
};

// X write, as left operands. A `scale` of 1 costs nothing.
template <typename T>
__device__ inline void scale_inputs(typename Operands<T>::Left (&writes)[kHalves], const Squares& x,
                                    const Gates& gates, float scale = 1) {
#pragma unroll
  for (int half = 0; half < kHalves; ++half) {
    Square scaled;
#pragma unroll
    for (int tile = 0; tile < 2; ++tile) {
      const auto factors = gates.factors_of(half, tile);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        scaled[tile][i] = x[half][tile][i] * (factors.write[i % 2] * scale);
    }
    writes[half].set(scaled);
  }
}

// Puts `values` in place of the block's inputs, from row 0.
template <typename T, int Blocks>
__device__ inline void replace_inputs(Rows<Blocks>& rows, const Squares& values, int block) {
  __syncwarp();
#pragma unroll
  for (int half = 0; half < kHalves; ++half) {
    uint32_t words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = pack<T>(values[half][i / 2] + i % 2 * 2);
    if constexpr (kCompiledCompute >= 90) {
      ptx::store_matrices_transposed(matrices_at(rows, block, 16 * half), words);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        uint4& piece = rows.own(16 * half + i / 2 * 8 + lane() / 4, block, i % 2);
        reinterpret_cast<uint32_t*>(&piece)[lane() % 4] = ptx::transposed(words[i]);
      }
    }
  }
}

}  // namespace ebbtide::mamba::prefill
