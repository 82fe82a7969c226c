// The vectors that multiply a 16-bit checkpoint.
//
// Such a checkpoint is exact in a 16-bit MMA, so only the vectors are split into two parts. Eight
// vectors' leading parts are the upper rows of the A operand, and their remainders the lower ones.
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

// The type in which a state is multiplied.
template <typename State>
using Multiplied = std::conditional_t<std::is_same_v<State, Split>, __half, State>;

// Two values as a word of fp16 or bf16, and what their rounding leaves as another.
template <typename T>
__device__ inline uint2 split_pair(float first, float second) {
  float pair[2] = {first, second};
  const uint32_t leading = pack<T>(pair);
  unpack<T>(leading, pair);
  pair[0] = first - pair[0], pair[1] = second - pair[1];
  return {leading, pack<T>(pair)};
}

// A warp makes an operand for such a state from a vector, of which each lane gives four channels.
template <typename State>
__device__ inline void make_operand(Vector& operand, float4 x) {
  using T = Multiplied<State>;
  const int lane = threadIdx.x % kWarpSize;
  if constexpr (std::is_same_v<T, __half>) {
    const HalfGain gain = HalfGain::for_largest(warp_max(largest_magnitude(x)));
    x = times(x, {gain.value(), gain.value(), gain.value(), gain.value()});
    if (lane == 0) operand.inverse_gain = gain.inverse();
  }
  const uint2 first = split_pair<T>(x.x, x.y), second = split_pair<T>(x.z, x.w);
  reinterpret_cast<uint4&>(operand.four(lane)) = {first.x, first.y, second.x, second.y};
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

  // The same in TF32, for a fragment of 16-bit values and the lane's four channels of its vector.
  __device__ void add(const Fragment& fragment, float4 x) {
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const SplitTf32<2> parts({i ? x.z : x.x, i ? x.w : x.y});
      const float operand[4] = {parts.high[0], parts.low[0], parts.high[1], parts.low[1]};
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        ptx::mma_tf32(sums_[c], operand, {fragment.values[c][i], fragment.values[c][i + 1]});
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
