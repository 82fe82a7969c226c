// A warp's maths for one chunk. With rows of the state as the products' rows, for each block:
//
//   Y = (S C') read + X weights' + D X        S = S decay + (X write) B
//
// So the state never leaves the accumulators, and the conv's results are already left operands.
#pragma once

#include "mamba/prefill/inputs.cuh"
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
      const auto place = share.place(p.sizes, own_warp() * Blocks + i / 2);
      const int row = place.row + i % 2 * 8 + lane() / 4;
      heads_[i / 2] = place.staged_head;
      if (p.d) skips[i / 2][i % 2].fetch(p.d.at(place.head, row), p.d.dtype);
    }
#pragma unroll
    for (int i = 0; i < 2 * Blocks; ++i)
      skips_[i / 2][i % 2] = skips[i / 2][i % 2].value(p.d.dtype);
  }

  // Advances the blocks, and leaves the outputs in the rows. load(x, block) gives a block's inputs.
  template <typename Load>
  __device__ void advance(Stage<T, Width, Blocks>& stage, Load load) {
    if constexpr (kMultipliesTogether<T>) {
#pragma unroll
      for (int block = 0; block < Blocks; ++block) advance_together(stage, load, block);
    } else {
      advance_alone(stage, load);
    }
  }

 private:
  using Left = typename Operands<T>::Left;

  // Each of B's and C's squares is loaded once for all the blocks.
  template <typename Load>
  __device__ void advance_alone(Stage<T, Width, Blocks>& stage, Load load) {
    Squares y[Blocks] = {};
    Left writes[Blocks][kHalves];
    read_states(y, stage.group);
#pragma unroll
    for (int block = 0; block < Blocks; ++block) {
      const HeadChunk<T>& head = stage.heads[heads_[block]];
      Squares x;
      load(x, block);
      scale_inputs<T>(writes[block], x, head);
      finish_outputs(stage.rows, y[block], x, head, block);
    }
    const auto decay_of = [&](int block) { return stage.heads[heads_[block]].decay(); };
    update_blocks(blocks, decay_of, writes, stage.group);
  }

  // The conv comes before the products, whose operands would leave it too few registers.
  template <typename Load>
  __device__ void advance_together(Stage<T, Width, Blocks>& stage, Load load, int block) {
    using Products = Warpgroup<T, Width>;
    const HeadChunk<T>& head = stage.heads[heads_[block]];
    Squares x, y;
    Left writes[kHalves];
    load(x, block);
    Products::read(y, blocks[block], stage.group, [&] { scale_inputs<T>(writes, x, head); });
    Products::template update<Blocks * Width <= kWidestPaired ? 8 : 4>(
        blocks[block], head.decay(), writes, stage.group,
        [&] { finish_outputs(stage.rows, y, x, head, block); });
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

  // Adds the chunk's own tokens to `y`, which is S C'. The outputs replace the block's inputs.
  __device__ void finish_outputs(Rows<Blocks>& rows, Squares& y, const Squares& x,
                                 const HeadChunk<T>& head, int block) const {
    Left inputs[kHalves];
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      Square& out = y[half];
#pragma unroll
      for (int tile = 0; tile < 2; ++tile) {
        const auto factors = head.factors_of(half, tile);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float skipped = skips_[block][i / 2] * x[half][tile][i];
          out[tile][i] = fmaf(out[tile][i], factors.read[i % 2], skipped);
        }
      }
      inputs[half].set(x[half]);
#pragma unroll
      for (int earlier = 0; earlier <= half; ++earlier) {
        const auto weights = head.weights[half + earlier][lane()];
        inputs[earlier].multiply(out[0], weights.rows[0]);
        inputs[earlier].multiply(out[1], weights.rows[1]);
      }
    }
    replace_inputs<T>(rows, y, block);
  }

  float skips_[Blocks][2];  // D, for the lane's two rows
  int heads_[Blocks];       // in a stage
};

}  // namespace ebbtide::mamba::prefill
