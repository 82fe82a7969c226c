// Two more warpgroups for a CTA of the scan that has an SM to itself. One moves the chunks, and the
// other does the conv a turn ahead, which leaves the scan's own warps only the state's maths.
//
// All warps meet at a barrier before each turn, from turn -1 to one past the last. At barrier n,
// chunk n + 1 has landed, chunk n has been convolved, and chunk n - 1 has its outputs.
#pragma once

#include "mamba/prefill/inputs.cuh"
#include "mamba/prefill/ring.cuh"

namespace ebbtide::mamba::prefill {

enum class Role { kMove, kConvolve, kScan };  // in the order of the CTA's warpgroups
constexpr int kHelpedThreads = 3 * kThreads;
constexpr int kHelperRegisters = 128, kHelpedRegisters = 240;

// Each of the scan's warps has one block.
template <typename T, int Width>
class Helpers {
  static constexpr int kStages = 5;
  using Chunks = Ring<T, Width, 1, Pass::kOutputs, kStages>;

 public:
  struct Shared {
    typename Chunks::Stages stages;
    float4 convolved[2][2 * kHalves][kThreads];  // by turn, each thread's tiles
  };

  __device__ static void move(const Segment& segment, const Mover<T, Width, 1>& mover) {
    const Chunks ring(segment, mover);
    ring.start(kStages - 2);
#pragma unroll 1
    for (int turn = -1; turn <= segment.turns(); ++turn) {
      ptx::wait_for_copy_groups<kStages - 3>();
      meet();
      if (turn > 0) ring.store_rows(turn - 1);
      ring.fetch(turn + kStages - 1);
    }
  }

  __device__ static void convolve(const Inputs<T, 1>& inputs, int turns, bool convolves) {
#pragma unroll 1
    for (int turn = -1; turn <= turns; ++turn) {
      meet();
      if (turn + 1 >= turns) continue;
      Squares x;
      Rows<1>& rows = Chunks::stage(turn + 1).rows;
      convolves ? inputs.template load<true>(x, rows, 0) : inputs.template load<false>(x, rows, 0);
#pragma unroll
      for (int i = 0; i < 2 * kHalves; ++i) {
        const float (&tile)[4] = x[i / 2][i % 2];
        convolved(turn + 1, i) = {tile[0], tile[1], tile[2], tile[3]};
      }
    }
  }

  // A turn of one of the scan's warps. The first and the last also take the barriers around them,
  // so that the state's load and store overlap the helpers' work.
  template <typename Warp>
  __device__ static void advance(Warp& warp, int turn, int turns) {
    if (turn == 0) meet();
    meet();
    warp.advance(Chunks::wait_for_group(turn), [&](Squares& x, int) {
#pragma unroll
      for (int i = 0; i < 2 * kHalves; ++i) {
        const float4 words = convolved(turn, i);
        float (&tile)[4] = x[i / 2][i % 2];
        tile[0] = words.x, tile[1] = words.y, tile[2] = words.z, tile[3] = words.w;
      }
    });
    if (turn == turns - 1) meet();
  }

 private:
  __device__ static void meet() { ptx::sync_branches(); }

  __device__ static float4& convolved(unsigned turn, int tile) {
    return dynamic_shared<Shared>().convolved[turn % 2][tile][threadIdx.x % kThreads];
  }
};

}  // namespace ebbtide::mamba::prefill
