// A warp's maths for one chunk. With rows of the state as the products' rows, for each block:
//
//   Y = (S C') read + X weights' + D X        S = S decay + (X write) B
//
// So the state never leaves the accumulators, and the conv's results are already left operands.
#pragma once

#include "mamba/prefill/block.cuh"
#include "mamba/prefill/stages.cuh"
#include "mamba/prefill/taps.cuh"

namespace ebbtide::mamba::prefill {

template <typename T, int Width, int Blocks>
class Warp {
 public:
  Block<Width> blocks[Blocks];

  __device__ Warp(const Work<T, Width>& work, const Share& share) {
    const Prefill& p = work.p;
    TapLoader loaders[Blocks][2];
    Scalar skips[Blocks][2];
#pragma unroll
    for (int i = 0; i < 2 * Blocks; ++i) {
      const auto place = share.place(p.sizes, warp_index() * Blocks + i / 2);
      const int row = place.row + i % 2 * 8 + lane() / 4;
      heads_[i / 2] = place.staged_head;
      if (work.conv.weight) loaders[i / 2][i % 2].fetch(work.conv, place.head * p.sizes.dim + row);
      if (p.d) skips[i / 2][i % 2].fetch(p.d.at(place.head, row), p.d.dtype);
    }
#pragma unroll
    for (int i = 0; i < 2 * Blocks; ++i) {
      taps_[i / 2][i % 2] = loaders[i / 2][i % 2].taps(work.conv);
      skips_[i / 2][i % 2] = skips[i / 2][i % 2].value(p.d.dtype);
    }
  }

  __device__ float decay(const Stage<T, Width, Blocks>& stage, int block) const {
    return stage.heads[heads_[block]].decay();
  }

  // Advances the blocks. In the second pass it leaves the outputs in the stage's rows.
  template <Pass P, bool Convolves>
  __device__ void advance(Stage<T, Width, Blocks>& stage, Rows<Blocks>& rows) {
    Square y[Blocks][kHalves] = {};
    Left writes[Blocks][kHalves];
    if constexpr (P == Pass::kOutputs) read_states(y, stage.group);
#pragma unroll
    for (int block = 0; block < Blocks; ++block) {
      const HeadChunk<T>& head = stage.heads[heads_[block]];
      Left inputs[kHalves];
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        Square x, scaled;
        Square& out = y[block][half];
        load_inputs<Convolves>(x, rows, block, half);
#pragma unroll
        for (int tile = 0; tile < 2; ++tile) {
          const auto factors = head.factors[8 * half + 4 * tile + lane() % 4];
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            scaled[tile][i] = x[tile][i] * factors.write[i % 2];
            out[tile][i] =
                fmaf(out[tile][i], factors.read[i % 2], skips_[block][i / 2] * x[tile][i]);
          }
        }
        writes[block][half].set(scaled);
        if constexpr (P == Pass::kOutputs) {
          inputs[half].set(x);
#pragma unroll
          for (int earlier = 0; earlier <= half; ++earlier) {
            const auto weights = head.weights[half + earlier][lane()];
            inputs[earlier].multiply(out[0], weights.rows[0]);
            inputs[earlier].multiply(out[1], weights.rows[1]);
          }
        }
      }
    }
    update_states(stage, writes);
    if constexpr (P == Pass::kOutputs) stage_outputs(rows, y);
  }

 private:
  using Left = typename Operands<T>::Left;

  __device__ static int lane() { return threadIdx.x % kWarpSize; }

  // The lane's address for four matrices whose words are in the order of a square's pairs.
  __device__ static uint32_t matrices_at(const Rows<Blocks>& rows, int block, int row) {
    const int own = row + lane() / 16 * 8 + lane() % 8;
    return ptx::shared_address(&rows.pieces[own][2 * block + lane() / 8 % 2]);
  }

  __device__ void read_states(Square (&y)[Blocks][kHalves], const GroupChunk<Width>& group) const {
#pragma unroll
    for (int step = 0; step < Width / 16; ++step) {
      Left states[Blocks];
#pragma unroll
      for (int block = 0; block < Blocks; ++block) states[block].set(blocks[block].squares[step]);
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        const uint4 c = group.c[step][half][lane()];
#pragma unroll
        for (int block = 0; block < Blocks; ++block) {
          states[block].multiply(y[block][half][0], uint2{c.x, c.y});
          states[block].multiply(y[block][half][1], uint2{c.z, c.w});
        }
      }
    }
  }

  // A lane's pair of tokens needs five inputs, which three loads at different rows bring.
  template <bool Convolves>
  __device__ void load_inputs(Square& x, const Rows<Blocks>& rows, int block, int half) const {
    uint32_t own[4], previous[4], oldest[4];
    ptx::load_matrices_transposed(own, matrices_at(rows, block, 16 * half + kHistory));
    if constexpr (Convolves) {
      ptx::load_matrices_transposed(previous, matrices_at(rows, block, 16 * half + 2));
      ptx::load_matrices_transposed(oldest, matrices_at(rows, block, 16 * half));
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float* pair = x[i / 2] + i % 2 * 2;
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

  // The products are summed apart from the state, since tensor cores truncate. Over thousands of
  // chunks with little decay, that would shrink it.
  __device__ void update_states(const Stage<T, Width, Blocks>& stage,
                                const Left (&writes)[Blocks][kHalves]) {
    float decays[Blocks];
#pragma unroll
    for (int block = 0; block < Blocks; ++block) decays[block] = decay(stage, block);
#pragma unroll
    for (int step = 0; step < Width / 16; ++step) {
      Square sums[Blocks] = {};
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        const uint4 b = stage.group.b[step][half][lane()];
#pragma unroll
        for (int block = 0; block < Blocks; ++block) {
          writes[block][half].multiply(sums[block][0], uint2{b.x, b.y});
          writes[block][half].multiply(sums[block][1], uint2{b.z, b.w});
        }
      }
#pragma unroll
      for (int i = 0; i < 8 * Blocks; ++i) {
        float& value = blocks[i / 8].squares[step][i / 4 % 2][i % 4];
        value = fmaf(value, decays[i / 8], sums[i / 8][i / 4 % 2][i % 4]);
      }
    }
  }

  __device__ static void stage_outputs(Rows<Blocks>& rows, const Square (&y)[Blocks][kHalves]) {
    __syncwarp();
#pragma unroll
    for (int square = 0; square < Blocks * kHalves; ++square) {
      const int block = square / kHalves, half = square % kHalves;
      uint32_t words[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) words[i] = pack<T>(y[block][half][i / 2] + i % 2 * 2);
      if constexpr (kCompiledCompute >= 90) {
        ptx::store_matrices_transposed(matrices_at(rows, block, 16 * half), words);
      } else {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          uint4& piece = rows.pieces[16 * half + i / 2 * 8 + lane() / 4][2 * block + i % 2];
          reinterpret_cast<uint32_t*>(&piece)[lane() % 4] = ptx::transposed(words[i]);
        }
      }
    }
    __syncwarp();
  }

  Taps taps_[Blocks][2];    // for the lane's two rows, as is skips_
  float skips_[Blocks][2];  // D
  int heads_[Blocks];       // in a stage
};

}  // namespace ebbtide::mamba::prefill
