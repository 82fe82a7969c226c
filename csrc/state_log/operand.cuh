// The vectors that multiply a checkpoint in shared memory.
//
// A 16-bit checkpoint is exact in a 16-bit MMA, so only the vectors are split into parts: two of
// fp16, or three of bf16. Eight vectors' first parts are the upper rows of an A operand, and their
// second parts the lower ones. Sixteen vectors' third parts fill another. A plain fp32 checkpoint
// is multiplied in TF32.
#pragma once

#include <bit>

#include "state_log/planes.cuh"

namespace ebbtide::log {

// A vector of a key's size. The padding puts neighbouring ones in different banks.
struct alignas(16) Vector {
  float channels[kBlockChannels];
  float inverse_gain;  // once it is an fp16 operand

  __device__ float4& four(int index) { return reinterpret_cast<float4*>(channels)[index]; }
  __device__ const float4& four(int index) const {
    return reinterpret_cast<const float4*>(channels)[index];
  }
};

// The type in which a state is multiplied.
template <typename State>
using Multiplied = std::conditional_t<std::is_same_v<State, Split>, __half, State>;

// Rounds four values to fp16 or bf16, and leaves in them what that loses.
template <typename T>
__device__ inline uint2 take_part(float4& x) {
  float pairs[2][2] = {{x.x, x.y}, {x.z, x.w}};
  const uint2 part = {pack<T>(pairs[0]), pack<T>(pairs[1])};
  unpack<T>(part.x, pairs[0]), unpack<T>(part.y, pairs[1]);
  x = {x.x - pairs[0][0], x.y - pairs[0][1], x.z - pairs[1][0], x.w - pairs[1][1]};
  return part;
}

// Accumulates a tile's products with eight vectors, of which each quad supplies one and gets its
// results. For the tile's values, a quad supplies two columns, as in a Fragment.
class TileProducts {
 public:
  // `column` is the lane's four channels of the quad's column c.
  template <typename T>
  __device__ void add(int c, uint4 parts, uint2 column) {
    const uint32_t operand[4] = {parts.x, parts.y, parts.z, parts.w};
    if constexpr (std::is_same_v<T, __half>) {
      ptx::mma_f16(sums_[c], operand, column);
    } else {
      ptx::mma_bf16(sums_[c], operand, column);
    }
  }

  // The same in TF32, for a fragment and the lane's four channels of its vector. A fragment of
  // 16-bit values is exact in TF32.
  template <bool ExactFragment>
  __device__ void add(const Fragment& fragment, float4 x) {
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const SplitTf32<2> parts({i ? x.z : x.x, i ? x.w : x.y});
      const float operand[4] = {parts.high[0], parts.low[0], parts.high[1], parts.low[1]};
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        const float pair[2] = {fragment.values[c][i], fragment.values[c][i + 1]};
        if constexpr (ExactFragment) {
          ptx::mma_tf32(sums_[c], operand, pair);
        } else {
          const SplitTf32<2> column(pair);
          ptx::mma_tf32(sums_[c], operand, column.high);
          ptx::mma_tf32(sums_[c], operand, column.low);
        }
      }
    }
  }

  // The lane has two adjacent columns in each half of the tile.
  __device__ static int first_column(int half) { return half * kTileColumns / 2 + 2 * quad_lane(); }
  __device__ float2 columns(int half, int lower) const {
    return {sums_[0][half + 2 * lower], sums_[1][half + 2 * lower]};
  }
  __device__ float2 columns(int half) const { return plus(columns(half, 0), columns(half, 1)); }

 private:
  float sums_[2][4] = {};
};

// A step's vectors in shared memory. A quad multiplies one from each of kEights eights at once.
template <typename State, int Count>
class Operands {
  using T = Multiplied<State>;
  // Two parts of bf16 keep only 16 bits, which would show in a bf16 output.
  static constexpr bool kHasThirds = std::is_same_v<T, __nv_bfloat16>;

 public:
  static constexpr int kEights = Count > 8 ? 2 : 1;

  // They are plain until they have been made.
  Vector vectors[Count];

  // The quad's operand from `first` on. Where there are too few, they repeat.
  __device__ static int own(int first) { return (first + quad()) % Count; }

  // A warp makes operand n from a vector, of which each lane gives four channels.
  __device__ void make(int n, float4 x) {
    const int lane = threadIdx.x % kWarpSize;
    if constexpr (std::is_same_v<T, __half>) {
      const HalfGain gain = HalfGain::for_largest(warp_max(largest_magnitude(x)));
      x = times(x, gain.value());
      if (lane == 0) vectors[n].inverse_gain = gain.inverse();
    }
    if constexpr (std::is_same_v<T, float>) {
      vectors[n].four(lane) = x;
    } else {
      const uint2 first = take_part<T>(x), second = take_part<T>(x);
      reinterpret_cast<uint4&>(vectors[n].four(lane)) = {first.x, second.x, first.y, second.y};
    }
    if constexpr (kHasThirds) {
      const uint2 third = take_part<T>(x);
      uint32_t* words = reinterpret_cast<uint32_t*>(&thirds_[pair_of(n)].four(lane)) + n / 8 % 2;
      words[0] = third.x, words[2] = third.y;
    }
  }

  // Four channels of the quad's operands.
  struct Fours {
    float4 of[kEights + kHasThirds];
  };

  __device__ Fours fours(int first, int index) const {
    Fours fours;
#pragma unroll
    for (int e = 0; e < kEights; ++e) fours.of[e] = vectors[own(first + 8 * e)].four(index);
    if constexpr (kHasThirds) fours.of[kEights] = thirds_[pair_of(own(first))].four(index);
    return fours;
  }

  // Accumulates their products with a tile.
  class Sums {
   public:
    __device__ void add(int c, const Fours& fours, uint2 column) {
#pragma unroll
      for (int i = 0; i < kEights + kHasThirds; ++i) {
        products_[i].template add<T>(c, std::bit_cast<uint4>(fours.of[i]), column);
      }
    }

    __device__ void add(const Fours& fours, const Fragment& fragment) {
#pragma unroll
      for (int e = 0; e < kEights; ++e) products_[e].template add<false>(fragment, fours.of[e]);
    }

    __device__ float2 columns(int eight, int half) const {
      const float2 sum = products_[eight].columns(half);
      return kHasThirds ? plus(sum, products_[kEights + kHasThirds - 1].columns(half, eight)) : sum;
    }

   private:
    TileProducts products_[kEights + kHasThirds];
  };

 private:
  // Operands that are eight apart share a vector of third parts.
  __device__ static int pair_of(int n) { return n / 16 * 8 + n % 8; }

  // With [[no_unique_address]] here, nvcc 13.0's device code puts later members past sizeof.
  std::conditional_t<kHasThirds, Vector[Count / kEights], char> thirds_;
};

}  // namespace ebbtide::log
