// What the prefill's kernels hand to each other. Operands are stored as the scan's products take
// them, so that it copies them as they are.
//
// Among each 16 channels of B and C, column 8 i + 2 c + e of a fragment is channel 4 c + 2 i + e.
// So lane c of a quad holds four neighbouring channels of the state, which it can store together.
#pragma once

#include "common/sequence.cuh"
#include "mamba/prefill/geometry.h"
#include "mamba/prefill/operands.cuh"
#include "mamba/prefill/taps.cuh"

namespace ebbtide::mamba::prefill {

constexpr int kHalves = kChunkTokens / 16;  // A half of a chunk is one side of a product.
constexpr int kCausalBlocks = 3;            // of halves: (0, 0), (1, 0) and (1, 1)

// Whether a warp's block leaves it many registers.
template <typename T, int Width>
constexpr bool kIsNarrowBf16 = std::is_same_v<T, __nv_bfloat16> && Width <= kWidestPaired;

__device__ inline int lane() { return threadIdx.x % kWarpSize; }

// In its warpgroup.
__device__ inline int own_warp() { return warp_index() & (kWarps - 1); }

// 16 x 16 values as the right operand of two products. Its four dense 8 x 8 matrices are in the
// order of a lane's words, which also makes it 16 rows of a wgmma::Panel.
struct alignas(128) RightSquare {
  uint32_t words[4][kWarpSize];

  __device__ void store(const uint32_t (&own)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i][lane()] = own[i];
  }

  // From shared memory.
  __device__ void load(uint2 (&tiles)[2]) const {
    uint32_t own[4];
    ptx::load_matrices(own, ptx::shared_address(words) + lane() * sizeof(uint4));
    tiles[0] = {own[0], own[1]}, tiles[1] = {own[2], own[3]};
  }
};

// A chunk of a group's B, after the conv. Tokens and channels that it lacks are zeros.
template <int Width>
struct GroupWrites {
  RightSquare b[kHalves][Width / 16];  // each for two tiles of channels, summed over tokens
};

// The same, with C.
template <int Width>
struct GroupChunk : GroupWrites<Width> {
  RightSquare c[Width / 16][kHalves];  // each for two tiles of tokens, summed over channels
};

// A chunk of a head's gates.
struct Gates {
  // Two neighbouring tokens' factors.
  struct alignas(16) Factors {
    float read[2];   // the decay from the chunk's start to the token
    float write[2];  // the token's step size, times the decay from it to the chunk's end
  };

  Factors factors[kChunkTokens / 2];

  __device__ float decay() const { return factors[kChunkTokens / 2 - 1].read[1]; }

  // For the lane's two columns of a tile.
  __device__ Factors factors_of(int half, int tile) const {
    return factors[8 * half + 4 * tile + lane() % 4];
  }
};

template <typename T>
struct HeadChunk : Gates {
  // The weight of token s's x in token t's output: C[t] B[s], s's step size, and the decay between.
  typename Operands<T>::Weights weights[kCausalBlocks][kWarpSize];
};

// What a segment does to a block: it scales the block by `decay`, and adds `sums`.
template <int Width>
struct alignas(16) BlockUpdate {
  float4 sums[Width / 8][kWarpSize];
  float decay;
};

template <typename T, int Width>
struct Workspace {
  float* taps;                  // [Taps::kCount, channel]
  T* histories;                 // [sequence, kHistory, channel]: the inputs before the first token
  GroupChunk<Width>* groups;    // [chunk, group]
  HeadChunk<T>* heads;          // [chunk, head]
  BlockUpdate<Width>* updates;  // [cut, 2, block]: the segment that starts there, and a first one

  // `take(bytes)` gives each array's memory.
  template <typename Take>
  static Workspace of(const Prefill& p, const Conv& conv, const Plan& plan, Take take) {
    const int64_t sequences = p.routing.sequences, groups = p.sizes.groups;
    const int64_t chunks = plan.first_chunk(sequences, p.routing.tokens);
    const auto array = [&]<typename Element>(Element*& first, int64_t count) {
      first = reinterpret_cast<Element*>(take(count * sizeof(Element)));
    };
    Workspace workspace;
    array(workspace.taps, conv.weight ? Taps::kCount * conv_channels(p.sizes) : 0);
    array(workspace.histories, conv.weight ? sequences * kHistory * conv_channels(p.sizes) : 0);
    array(workspace.groups, chunks * groups);
    array(workspace.heads, chunks * groups * p.sizes.group_heads);
    array(workspace.updates, 2 * plan.cuts * groups * plan.group_blocks);
    return workspace;
  }
};

template <typename T, int Width>
struct Work {
  Prefill p;
  Conv conv;  // without a weight, there is none
  Plan plan;
  Workspace<T, Width> workspace;

  __device__ const float* tap(int index, int channel) const {
    return workspace.taps + index * conv_channels(p.sizes) + channel;
  }

  __device__ const T* history(int sequence, int channel) const {
    return workspace.histories + int64_t{sequence} * kHistory * conv_channels(p.sizes) + channel;
  }
};

// A checkpoint in a sequence's own slot would be overwritten, so it is dropped.
__device__ inline Checkpoint own_checkpoint(const Prefill& p, const Sequence& sequence) {
  const Checkpoint checkpoint = checkpoint_of(p.routing, p.prompts, sequence);
  return checkpoint.slot == sequence.start_slot ? Checkpoint{} : checkpoint;
}

}  // namespace ebbtide::mamba::prefill
