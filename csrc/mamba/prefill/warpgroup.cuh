// The scan's two large products on Hopper. The CTA's four warps each bring a block, and multiply
// together, straight from the stage's B and C.
#pragma once

#include "common/wgmma.cuh"
#include "mamba/prefill/block.cuh"

namespace ebbtide::mamba::prefill {

static_assert(kThreads == wgmma::kThreads);

template <typename T, int Width>
struct Warpgroup {
  using Left = typename Operands<T>::Left;

  // y = S C'. As in update(), meanwhile() may run while the tensor cores work.
  template <typename Meanwhile>
  __device__ static void read(Square (&y)[kHalves], const Block<Width>& block,
                              const GroupChunk<Width>& group, Meanwhile meanwhile) {
    constexpr int kAtOnce = std::min(Width, kWidestPaired) / 16;
#pragma unroll
    for (int first = 0; first < Width / 16; first += kAtOnce) {
      Left states[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) states[i].set(block.squares[first + i]);
      multiply(y, states, group.c + first, 0, first > 0);
      if (first == 0) meanwhile();
      wait_for(y);
    }
  }

  // S = S decay + writes B, for `AtOnce` squares at a time.
  template <int AtOnce, typename Meanwhile>
  __device__ static void update(Block<Width>& block, float decay, Left (&writes)[kHalves],
                                const GroupChunk<Width>& group, Meanwhile meanwhile) {
    constexpr int kAtOnce = std::min(AtOnce, Width / 16);
#pragma unroll
    for (int first = 0; first < Width / 16; first += kAtOnce) {
      Square sums[kAtOnce];
      multiply(sums, writes, group.b, first, false);
      if (first == 0) meanwhile();
      wait_for(sums);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) block.update(first + i, decay, sums[i]);
    }
  }

  // Starts S += writes B. The tensor cores' truncation builds up, unlike in update().
  __device__ static void start_adding(Block<Width>& block, Left (&writes)[kHalves],
                                      const GroupWrites<Width>& group) {
    constexpr int kAtOnce = std::min(Width, kWidestPaired) / 16;
#pragma unroll
    for (int first = 0; first < Width / 16; first += kAtOnce) {
      auto& sums = reinterpret_cast<Square(&)[kAtOnce]>(block.squares[first]);
      multiply(sums, writes, group.b, first, true);
    }
  }

  template <int Count>
  __device__ static void wait_for(Square (&sums)[Count]) {
    wgmma::wait_for(flat(sums));
  }

 private:
  template <int Count>
  __device__ static auto& flat(Square (&sums)[Count]) {
    return reinterpret_cast<float (&)[8 * Count]>(sums);
  }

  // Starts the sum over i of lefts[i] times the `Count` squares from rights[i][column] on.
  template <int Count, int Steps, int Columns>
  __device__ static void multiply(Square (&sums)[Count], Left (&lefts)[Steps],
                                  const RightSquare (*rights)[Columns], int column, bool adds) {
    const auto first = wgmma::Matrix<128>::at(ptx::shared_address(&rights[0][column]));
    wgmma::fence_operand(reinterpret_cast<uint32_t (&)[Steps][4]>(lefts));
    wgmma::fence();
#pragma unroll
    for (int i = 0; i < Steps; ++i) {
      const wgmma::Panel panel{(first + i * sizeof(*rights)).location};
      wgmma::mma_16bit<T, 16 * Count>(flat(sums), lefts[i].words, panel, adds || i > 0);
    }
    wgmma::commit();
  }
};

}  // namespace ebbtide::mamba::prefill
