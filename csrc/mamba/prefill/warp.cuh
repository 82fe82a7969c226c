// A warp's maths for one chunk. With rows of the state as the products' rows, for each block:
//
//   Y = (S C') read + X weights' + D X        S = S decay + (X write) B
//
// So the state never leaves the accumulators, and the conv's results are already left operands.
#pragma once

#include "mamba/prefill/stages.cuh"
#include "mamba/prefill/warpgroup.cuh"

namespace ebbtide::mamba::prefill {

template <typename T, int Width, int Blocks>
class Warp {
 public:
  Block<Width> blocks[Blocks];

  __device__ Warp(const Work<T, Width>& work, const Share& share) {
    const Prefill& p = work.p;
    Scalar skips[Blocks][2];
#pragma unroll
    for (int i = 0; i < 2 * Blocks; ++i) {
      const auto place = share.place(p.sizes, warp_index() * Blocks + i / 2);
      const int row = place.row + i % 2 * 8 + lane() / 4;
      heads_[i / 2] = place.staged_head;
      if (work.conv.weight)
        taps_[i / 2][i % 2] = work.workspace.taps[place.head * p.sizes.dim + row];
      if (p.d) skips[i / 2][i % 2].fetch(p.d.at(place.head, row), p.d.dtype);
    }
#pragma unroll
    for (int i = 0; i < 2 * Blocks; ++i)
      skips_[i / 2][i % 2] = skips[i / 2][i % 2].value(p.d.dtype);
  }

  __device__ float decay(const Stage<T, Width, Blocks>& stage, int block) const {
    return stage.heads[heads_[block]].decay();
  }

  // Advances the blocks. In the second pass it leaves the outputs in the stage's rows.
  template <Pass P, bool Convolves>
  __device__ void advance(Stage<T, Width, Blocks>& stage, Rows<Blocks>& rows) {
    if constexpr (kMultipliesTogether<T>) {
#pragma unroll
      for (int block = 0; block < Blocks; ++block)
        advance_together<P, Convolves>(stage, rows, block);
    } else {
      advance_alone<P, Convolves>(stage, rows);
    }
  }

 private:
  using Left = typename Operands<T>::Left;
  using Squares = Square[kHalves];  // a block's rows, for a chunk's tokens

  // Each of B's and C's squares is loaded once for all the blocks.
  template <Pass P, bool Convolves>
  __device__ void advance_alone(const Stage<T, Width, Blocks>& stage, Rows<Blocks>& rows) {
    Squares y[Blocks] = {};
    Left writes[Blocks][kHalves];
    if constexpr (P == Pass::kOutputs) read_states(y, stage.group);
#pragma unroll
    for (int block = 0; block < Blocks; ++block) {
      Squares x;
      load_inputs<Convolves>(x, rows, block);
      scale_inputs(writes[block], x, stage, block);
      if constexpr (P == Pass::kOutputs) finish_outputs(rows, y[block], x, stage, block);
    }
    update_states(stage, writes);
  }

  // The conv comes before the products, whose operands would leave it too few registers.
  template <Pass P, bool Convolves>
  __device__ void advance_together(const Stage<T, Width, Blocks>& stage, Rows<Blocks>& rows,
                                   int block) {
    using Products = Warpgroup<T, Width>;
    Squares x, y;
    Left writes[kHalves];
    load_inputs<Convolves>(x, rows, block);
    const auto scale = [&] { scale_inputs(writes, x, stage, block); };
    if constexpr (P == Pass::kOutputs) {
      Products::read(y, blocks[block], stage.group, scale);
    } else {
      scale();
    }
    Products::update(blocks[block], decay(stage, block), writes, stage.group, [&] {
      if constexpr (P == Pass::kOutputs) finish_outputs(rows, y, x, stage, block);
    });
  }

  __device__ static int lane() { return threadIdx.x % kWarpSize; }

  // The lane's address for four matrices whose words are in the order of a square's pairs.
  __device__ static uint32_t matrices_at(const Rows<Blocks>& rows, int block, int row) {
    const int own = row + lane() / 16 * 8 + lane() % 8;
    return ptx::shared_address(&rows.pieces[own][2 * block + lane() / 8 % 2]);
  }

  __device__ void read_states(Squares (&y)[Blocks], const GroupChunk<Width>& group) const {
#pragma unroll
    for (int step = 0; step < Width / 16; ++step) {
      Left states[Blocks];
#pragma unroll
      for (int block = 0; block < Blocks; ++block) states[block].set(blocks[block].squares[step]);
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        uint2 c[2];
        group.c[step][half].load(c);
#pragma unroll
        for (int i = 0; i < 2 * Blocks; ++i)
          states[i / 2].multiply(y[i / 2][half][i % 2], c[i % 2]);
      }
    }
  }

  // A lane's pair of tokens needs five inputs, which three loads at different rows bring.
  template <bool Convolves>
  __device__ void load_inputs(Squares& x, const Rows<Blocks>& rows, int block) const {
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

  __device__ auto factors_of(const Stage<T, Width, Blocks>& stage, int block, int half,
                             int tile) const {
    return stage.heads[heads_[block]].factors[8 * half + 4 * tile + lane() % 4];
  }

  __device__ void scale_inputs(Left (&writes)[kHalves], const Squares& x,
                               const Stage<T, Width, Blocks>& stage, int block) const {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      Square scaled;
#pragma unroll
      for (int tile = 0; tile < 2; ++tile) {
        const auto factors = factors_of(stage, block, half, tile);
#pragma unroll
        for (int i = 0; i < 4; ++i) scaled[tile][i] = x[half][tile][i] * factors.write[i % 2];
      }
      writes[half].set(scaled);
    }
  }

  // Adds the chunk's own tokens to `y`, which is S C'. The outputs replace the block's inputs.
  __device__ void finish_outputs(Rows<Blocks>& rows, Squares& y, const Squares& x,
                                 const Stage<T, Width, Blocks>& stage, int block) const {
    Left inputs[kHalves];
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      Square& out = y[half];
#pragma unroll
      for (int tile = 0; tile < 2; ++tile) {
        const auto factors = factors_of(stage, block, half, tile);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float skipped = skips_[block][i / 2] * x[half][tile][i];
          out[tile][i] = fmaf(out[tile][i], factors.read[i % 2], skipped);
        }
      }
      inputs[half].set(x[half]);
#pragma unroll
      for (int earlier = 0; earlier <= half; ++earlier) {
        const auto weights = stage.heads[heads_[block]].weights[half + earlier][lane()];
        inputs[earlier].multiply(out[0], weights.rows[0]);
        inputs[earlier].multiply(out[1], weights.rows[1]);
      }
    }
    stage_outputs(rows, y, block);
  }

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
        uint2 b[2];
        stage.group.b[half][step].load(b);
#pragma unroll
        for (int i = 0; i < 2 * Blocks; ++i)
          writes[i / 2][half].multiply(sums[i / 2][i % 2], b[i % 2]);
      }
#pragma unroll
      for (int block = 0; block < Blocks; ++block)
        blocks[block].update(step, decays[block], sums[block]);
    }
  }

  __device__ static void stage_outputs(Rows<Blocks>& rows, const Squares& y, int block) {
    __syncwarp();
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      uint32_t words[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) words[i] = pack<T>(y[half][i / 2] + i % 2 * 2);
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
