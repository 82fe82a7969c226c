// The vectors that multiply a checkpoint in shared memory.
//
// A 16-bit checkpoint is exact in a 16-bit MMA, so only the vectors are split into parts: two of
// fp16, or three of bf16. Eight vectors' first parts are the upper rows of the A operand, and their
// second parts the lower ones. A plain fp32 checkpoint is multiplied in TF32.
#pragma once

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
  // Four channels of an operand.
  __device__ uint4 parts(int index) const {
    return reinterpret_cast<const uint4*>(channels)[index];
  }
};

template <typename State>
struct Operand : Vector {};

// Two parts of bf16 keep only 16 bits, which would show in a bf16 output.
template <>
struct Operand<__nv_bfloat16> : Vector {
  uint4 third_parts[kBlockChannels / 4];  // as the upper rows, above zeros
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

// A warp makes an operand for such a state from a vector, of which each lane gives four channels.
template <typename State>
__device__ inline void make_operand(Operand<State>& operand, float4 x) {
  using T = Multiplied<State>;
  const int lane = threadIdx.x % kWarpSize;
  if constexpr (std::is_same_v<T, __half>) {
    const HalfGain gain = HalfGain::for_largest(warp_max(largest_magnitude(x)));
    x = times(x, {gain.value(), gain.value(), gain.value(), gain.value()});
    if (lane == 0) operand.inverse_gain = gain.inverse();
  }
  if constexpr (std::is_same_v<T, float>) {
    operand.four(lane) = x;
  } else {
    const uint2 first = take_part<T>(x), second = take_part<T>(x);
    reinterpret_cast<uint4&>(operand.four(lane)) = {first.x, second.x, first.y, second.y};
  }
  if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    const uint2 third = take_part<T>(x);
    operand.third_parts[lane] = {third.x, 0, third.y, 0};
  }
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
  __device__ float2 columns(int half) const {
    return {sums_[0][half] + sums_[0][half + 2], sums_[1][half] + sums_[1][half + 2]};
  }

 private:
  float sums_[2][4] = {};
};

}  // namespace ebbtide::log
