// The recurrence itself: a warp's columns of one head's state, held in registers as fp32.
#pragma once

#include "common/numeric.cuh"
#include "common/packed.cuh"
#include "delta/geometry.h"

namespace ebbtide::delta {

// One token's q and k in shared memory. The L2 norm is kept as two factors, not applied.
template <int KeyDim>
struct alignas(16) TokenKeys {
  float qk[2 * KeyDim];  // q, then k, each in the tile's staged order
  float q_scale;
  float k_scale;
  float q_dot_k;
};

// One token's gates for one head, in shared memory.
template <int Channels>
struct alignas(16) TokenGates {
  float decay[Channels];  // in the tile's staged order
  float beta;
};

template <typename State, int KeyDim, bool PerChannel, TileShape Shape>
class Tile {
 public:
  static constexpr int kKeyDim = KeyDim;
  static constexpr int kColumns = Shape.columns();
  static constexpr int kStateBytes = sizeof(State);
  static constexpr int kColumnBytes = KeyDim * sizeof(State);
  static constexpr int kGateChannels = PerChannel ? KeyDim : 1;
  static constexpr int kAdjacentChannels = Shape.load_bytes / sizeof(State);
  using Keys = TokenKeys<KeyDim>;
  using Gates = TokenGates<kGateChannels>;

 private:
  static constexpr int kSubwarps = Shape.subwarps;
  static constexpr int kDepth = Shape.depth;
  static constexpr int kLanes = Shape.lanes();
  static constexpr int kLoadBytes = Shape.load_bytes;
  static constexpr int kWords = kLoadBytes / 4;
  static constexpr int kVector = kLoadBytes / sizeof(State);  // values in one load
  static constexpr int kValues = KeyDim / kLanes;             // a lane's values in one column
  static constexpr int kLoads = kValues / kVector;

  static_assert(kLoads * kVector * kLanes == KeyDim, "a segment's loads must tile a column");
  static_assert(kValues % 4 == 0, "q and k are read as float4");
  static_assert(kMinHeadDim % kColumns == 0, "a tile must not straddle heads");
  static_assert(kDepth <= kLanes, "each column needs a lane to report its output");

 public:
  // Where a key channel is staged. In this order a subwarp reads q and k as consecutive float4s,
  // free of bank conflicts, whatever the width of the state's loads.
  __device__ static int position_of(unsigned channel) {
    const unsigned lane = channel / kVector % kLanes;
    const unsigned value = channel / (kVector * kLanes) * kVector + channel % kVector;
    return (value / 4 * kLanes + lane) * 4 + value % 4;
  }

  // The column whose output step() returns to this lane, if the lane has_output().
  __device__ static int output_column() { return lane() * kSubwarps + subwarp(); }
  __device__ static bool has_output() { return lane() < kDepth; }

  // Starts the loads, which stay in flight until widen_fetched(). The raw words wait in the state's
  // own registers. `columns` is the address of the tile's first column, here and in store().
  // A state whose `key_dim` is less than the tile's is padded with zeros.
  __device__ void fetch(const char* columns, int key_dim = KeyDim) {
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        uint32_t words[kWords] = {};
        if (is_inside(i, key_dim))
          ptx::load_streaming(words, columns + lane_offset(key_dim) + load_offset(d, i, key_dim));
#pragma unroll
        for (int w = 0; w < kWords; ++w) state_[d][i * kWords + w] = __uint_as_float(words[w]);
      }
    }
  }

  // Brings a tile into L2 without tying up registers.
  __device__ static void prefetch(const char* columns, int key_dim = KeyDim) {
    constexpr int kLine = 128;
    static_assert(kColumns * kColumnBytes <= kWarpSize * kLine);
    const int offset = threadIdx.x % kWarpSize * kLine;
    if (offset < kColumns * column_bytes(key_dim)) ptx::prefetch_l2(columns + offset);
  }

  __device__ void widen_fetched() {
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
#pragma unroll
      for (int w = kLoads * kWords - 1; w >= 0; --w) {
        unpack<State>(__float_as_uint(state_[d][w]), &state_[d][w * kVector / kWords]);
      }
    }
  }

  __device__ void store(char* columns, int key_dim = KeyDim) const {
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        uint32_t words[kWords];
#pragma unroll
        for (int w = 0; w < kWords; ++w) {
          words[w] = pack<State>(&state_[d][i * kVector + w * kVector / kWords]);
        }
        if (is_inside(i, key_dim))
          ptx::store_words(columns + lane_offset(key_dim) + load_offset(d, i, key_dim), words);
      }
    }
  }

  // One token: S = decay * S; u = beta * (v - S k); S += u k'; o = S q.
  // o is formed as (decay * S) q + u (k . q), so that both reductions run side by side.
  // `v` points at the tile's first column. `u`, if given, receives the update of output_column().
  __device__ float step(const Keys& keys, const Gates& gates, const float* v, float* u = nullptr) {
    if constexpr (PerChannel) decay_channels(gates.decay);
    const float decay = PerChannel ? 1.f : gates.decay[0];

    float q[kValues], k[kValues];
    read_staged(q, keys.qk);
    read_staged(k, keys.qk + KeyDim);
    float along_k[kDepth], along_q[kDepth];
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      along_k[d] = decay * warp_reduce_sum<kLanes>(dot(state_[d], k));
      along_q[d] = decay * warp_reduce_sum<kLanes>(dot(state_[d], q));
    }

    float output = 0.f;
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      const float error = v[d * kSubwarps + subwarp()] - keys.k_scale * along_k[d];
      const float update = gates.beta * keys.k_scale * error;
#pragma unroll
      for (int i = 0; i < kValues; ++i) state_[d][i] = fmaf(update, k[i], decay * state_[d][i]);
      // Lane d ends with column d's output. With ==, nvcc would index an array in local memory.
      if (lane() >= d) output = fmaf(update, keys.q_dot_k, along_q[d]);
      if (u && lane() >= d) *u = gates.beta * error;
    }
    return output * keys.q_scale;
  }

 private:
  __device__ static int lane() { return threadIdx.x % kLanes; }
  __device__ static int subwarp() { return threadIdx.x % kWarpSize / kLanes; }
  __device__ static constexpr int column_bytes(int key_dim) { return key_dim * kStateBytes; }
  __device__ static int lane_offset(int key_dim) {
    return subwarp() * column_bytes(key_dim) + lane() * kLoadBytes;
  }
  __device__ static constexpr int load_offset(int d, int i, int key_dim) {
    return d * kSubwarps * column_bytes(key_dim) + i * kLanes * kLoadBytes;
  }
  __device__ static bool is_inside(int load, int key_dim) {
    return key_dim == KeyDim || (load * kLanes + lane()) * kVector < key_dim;
  }

  __device__ static void read_staged(float (&values)[kValues], const float* staged) {
#pragma unroll
    for (int i = 0; i < kValues; i += 4) {
      const float4 four = reinterpret_cast<const float4*>(staged)[i / 4 * kLanes + lane()];
      values[i] = four.x, values[i + 1] = four.y, values[i + 2] = four.z, values[i + 3] = four.w;
    }
  }

  // An fp32 tile has 8 or 16 lanes to a column. With 8, a lane sums its even and odd loads
  // separately, as two of 16 lanes would, so a sequence gets the same bits whichever shape its
  // batch selects.
  __device__ static float dot(const float (&a)[kValues], const float (&b)[kValues]) {
    constexpr int kChains = kLanes < 16 && kLoads > 1 ? 2 : 1;
    float sums[kChains] = {};
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      float& sum = sums[(kStateBytes == 4 ? i / kVector : i) % kChains];
      sum = fmaf(a[i], b[i], sum);
    }
    return kChains == 1 ? sums[0] : sums[0] + sums[kChains - 1];
  }

  __device__ void decay_channels(const float* staged) {
    float decay[kValues];
    read_staged(decay, staged);
#pragma unroll
    for (int i = 0; i < kDepth * kValues; ++i)
      state_[i / kValues][i % kValues] *= decay[i % kValues];
  }

  float state_[kDepth][kValues] = {};
};

}  // namespace ebbtide::delta
