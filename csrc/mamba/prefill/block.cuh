// 16 rows of a head's state, in a warp's accumulators.
#pragma once

#include "common/vec4.cuh"
#include "mamba/prefill/workspace.cuh"

namespace ebbtide::mamba::prefill {

template <int Width>
struct Block {
  static constexpr int kSquares = Width / 16;

  Square squares[kSquares] = {};

  // `first` is the address of the block's first row in a pool.
  __device__ void load(const char* first, DType dtype, int dstate) {
    read(first, dtype, dstate, [](float& own, float stored) { own = stored; });
  }

  __device__ void add(const char* first, DType dtype, int dstate, float scale) {
    read(first, dtype, dstate, [&](float& own, float stored) { own = fmaf(stored, scale, own); });
  }

  __device__ void store(char* first, DType dtype, int dstate) {
    in_pool(first, dtype, dstate, [&]<typename State>(char* address, Square& square, int r) {
      const Floats values = {square[0][2 * r], square[0][2 * r + 1], square[1][2 * r],
                             square[1][2 * r + 1]};
      ptx::store_words(address, Vec4<State>::rounded(values).words);
    });
  }

  // `sums` is summed apart from the state, since tensor cores truncate. Over thousands of chunks
  // with little decay, that would shrink it.
  __device__ void update(int square, float decay, const Square& sums) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float& value = squares[square][i / 4][i % 4];
      value = fmaf(value, decay, sums[i / 4][i % 4]);
    }
  }

  __device__ void apply(const BlockUpdate<Width>& update) { apply(update, update.decay); }

  __device__ void apply(const BlockUpdate<Width>& update, float decay) {
#pragma unroll
    for (int i = 0; i < 2 * kSquares; ++i) {
      const float4 sums = update.sums[i][lane()];
      float (&tile)[4] = squares[i / 2][i % 2];
      tile[0] = fmaf(tile[0], decay, sums.x), tile[1] = fmaf(tile[1], decay, sums.y);
      tile[2] = fmaf(tile[2], decay, sums.z), tile[3] = fmaf(tile[3], decay, sums.w);
    }
  }

  __device__ void store(BlockUpdate<Width>& update, float decay) const {
    if (lane() == 0) update.decay = decay;
#pragma unroll
    for (int i = 0; i < 2 * kSquares; ++i) {
      const float (&tile)[4] = squares[i / 2][i % 2];
      update.sums[i][lane()] = {tile[0], tile[1], tile[2], tile[3]};
    }
  }

 private:
  template <typename Take>
  __device__ void read(const char* first, DType dtype, int dstate, Take take) {
    in_pool(first, dtype, dstate, [&]<typename State>(const char* address, Square& square, int r) {
      Vec4<State> words;
      Floats values;
      ptx::load_words(words.words, address);
      words.widen(values);
#pragma unroll
      for (int i = 0; i < kLaneChannels; ++i) take(square[i / 2][2 * r + i % 2], values[i]);
    });
  }

  // Calls visit<State>(address, square, r) for each four channels that the lane has of a row.
  template <typename Byte, typename Visit>
  __device__ void in_pool(Byte* first, DType dtype, int dstate, Visit visit) {
    const auto as = [&]<typename State>() {
      const int channel = lane() % 4 * kLaneChannels;
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        Byte* row = first + ((lane() / 4 + 8 * r) * dstate + channel) * sizeof(State);
        asm volatile("" : "+l"(row));  // keeps the compiler from making an address for each square
#pragma unroll
        for (int i = 0; i < kSquares; ++i) {
          if (16 * i + channel < dstate)
            visit.template operator()<State>(row + 16 * i * sizeof(State), squares[i], r);
        }
      }
    };
    if (dtype == DType::kFloat32) return as.template operator()<float>();
    if (dtype == DType::kFloat16) return as.template operator()<__half>();
    as.template operator()<__nv_bfloat16>();
  }
};

// S = S decay_of(block) + writes B, by one warp. Each of B's squares is loaded once for all blocks.
template <int Width, int Blocks, typename DecayOf, typename Left>
__device__ inline void update_blocks(Block<Width> (&blocks)[Blocks], DecayOf decay_of,
                                     const Left (&writes)[Blocks][kHalves],
                                     const GroupWrites<Width>& group) {
  float decays[Blocks];
#pragma unroll
  for (int block = 0; block < Blocks; ++block) decays[block] = decay_of(block);
#pragma unroll
  for (int step = 0; step < Width / 16; ++step) {
    Square sums[Blocks] = {};
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      uint2 b[2];
      group.b[half][step].load(b);
#pragma unroll
      for (int i = 0; i < 2 * Blocks; ++i)
        writes[i / 2][half].multiply(sums[i / 2][i % 2], b[i % 2]);
    }
#pragma unroll
    for (int block = 0; block < Blocks; ++block)
      blocks[block].update(step, decays[block], sums[block]);
  }
}

}  // namespace ebbtide::mamba::prefill
