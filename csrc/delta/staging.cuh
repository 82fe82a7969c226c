// Per-token work that is done once for a CTA and left in shared memory: gates and the L2 norm.
#pragma once

#include "delta/gates.cuh"
#include "delta/tile.cuh"

namespace ebbtide::delta {

template <typename Tile>
class GateChannel : public GateInputs {
 public:
  __device__ void stage(typename Tile::Gates& staged, const Gates& gates, int channel) const {
    const GateValues gate = values(gates);
    staged.decay[Tile::position_of(channel)] = decay_from_log(gate.log_decay);
    if (channel == 0) staged.beta = gate.beta * gates.beta_scale;
  }
};

// What four columns of a normalised output are multiplied by: the weight and the activated z.
class OutGate {
 public:
  __device__ void fetch(const Params& p, const Norm& norm, const char* z, int column) {
    fetch_scale(norm), fetch_columns(p, norm, z, column);
  }

  __device__ void fetch_scale(const Norm& norm) {
    if (norm.out_scale) out_scale_ = __uint_as_float(ptx::load_u32(norm.out_scale));
  }

  __device__ void fetch_columns(const Params& p, const Norm& norm, const char* z, int column) {
    const char* weight = norm.weight.at(column);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      z_[i].fetch(z + i * norm.z.stride[3], p.q.dtype);
      weight_[i].fetch(weight + i * norm.weight.stride[0], norm.weight.dtype);
    }
  }

  template <float Sigmoid(float) = sigmoid>
  __device__ float4 value(const Params& p, const Norm& norm) const {
    float gates[4];
    const float scale = __fdividef(1.f, out_scale_);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float gate = gate_of<Sigmoid>(norm, z_[i].value(p.q.dtype));
      gates[i] = scale * weight_[i].opaque().value(norm.weight.dtype) * gate;
    }
    return {gates[0], gates[1], gates[2], gates[3]};
  }

 private:
  Scalar z_[4], weight_[4];
  float out_scale_ = 1.f;
};

// A warp normalises, gates and writes a head's output. Each lane writes four columns from `out` on.
__device__ inline void write_normed(char* out, const Params& p, const Norm& norm,
                                    const float* values, float4 gate) {
  const int lane = threadIdx.x % kWarpSize;
  const bool inside = lane * 4 < p.value_dim;
  const float4 o = inside ? reinterpret_cast<const float4*>(values)[lane] : float4{};
  const float r = norm_factor(norm, p.value_dim, [&](float unit) {
    const float4 scaled = times(o, {unit, unit, unit, unit});
    return warp_reduce_sum(dot(scaled, scaled));
  });
  if (!inside) return;
  store_outputs(out, p.out.stride[3], p.out.dtype,
                {o.x * r * gate.x, o.y * r * gate.y, o.z * r * gate.z, o.w * r * gate.w});
}

// The same for a head of two blocks. `gates` has the lane's gate in each.
__device__ inline void write_normed(char* out, const Params& p, const Norm& norm,
                                    const float* values, const float4 (&gates)[2]) {
  const int lane = threadIdx.x % kWarpSize;
  const auto inside = [&](int block) { return block * kBlockWidth + lane * 4 < p.value_dim; };
  const auto scaled = [&](int block, float by) {
    const float4* fours = reinterpret_cast<const float4*>(values + block * kBlockWidth);
    return inside(block) ? times(fours[lane], {by, by, by, by}) : float4{};
  };
  const float r = norm_factor(norm, p.value_dim, [&](float unit) {
    const float4 first = scaled(0, unit), second = scaled(1, unit);
    return warp_reduce_sum(dot(first, first) + dot(second, second));
  });
#pragma unroll
  for (int block = 0; block < 2; ++block, out += kBlockWidth * p.out.stride[3]) {
    const float4 o = times(scaled(block, r), gates[block]);
    if (inside(block)) store_outputs(out, p.out.stride[3], p.out.dtype, {o.x, o.y, o.z, o.w});
  }
}

// A warp's running sums over one token's q and k.
struct KeySums {
  float qq = 0.f, kk = 0.f, qk = 0.f;

  __device__ void add(float q, float k) { qq += q * q, kk += k * k, qk += q * k; }

  template <int KeyDim>
  __device__ void stage(TokenKeys<KeyDim>& keys, const Params& p) const {
    const float q_norm = warp_reduce_sum(qq), k_norm = warp_reduce_sum(kk),
                q_dot_k = warp_reduce_sum(qk);
    if (threadIdx.x % kWarpSize != 0) return;
    keys.q_scale = q_scale_of(p, q_norm);
    keys.k_scale = k_scale_of(p, k_norm);
    keys.q_dot_k = q_dot_k;
  }
};

// A warp's share of the work on one token: q, k and `columns` columns of v.
template <typename Tile>
class TokenVectors {
 public:
  __device__ void fetch(const Params& p, int token, int key_head, int member, int first_column,
                        int columns) {
#pragma unroll
    for (int i = 0; i < kKeyLoads; ++i) {
      if (index(i) < Tile::kKeyDim) {
        q_[i].fetch(p.q.at(token, key_head, index(i)), p.q.dtype);
        k_[i].fetch(p.k.at(token, key_head, index(i)), p.q.dtype);
      }
    }
#pragma unroll
    for (int i = 0; i < kValueLoads; ++i) {
      if (index(i) < columns) {
        v_[i].fetch(p.v.at(token, key_head, member, first_column + index(i)), p.q.dtype);
      }
    }
  }

  __device__ void stage(typename Tile::Keys& keys, float* v, const Params& p, int columns) const {
    KeySums sums;
#pragma unroll
    for (int i = 0; i < kKeyLoads; ++i) {
      const float q = q_[i].value(p.q.dtype), k = k_[i].value(p.q.dtype);
      sums.add(q, k);
      if (index(i) < Tile::kKeyDim) {
        keys.qk[Tile::position_of(index(i))] = q;
        keys.qk[Tile::kKeyDim + Tile::position_of(index(i))] = k;
      }
    }
#pragma unroll
    for (int i = 0; i < kValueLoads; ++i) {
      if (index(i) < columns) v[index(i)] = v_[i].value(p.q.dtype);
    }
    sums.stage(keys, p);
  }

 private:
  static constexpr int kKeyLoads = ceil_div(Tile::kKeyDim, kWarpSize);
  static constexpr int kValueLoads = kBlockWidth / kWarpSize;

  __device__ static int index(int i) { return i * kWarpSize + threadIdx.x % kWarpSize; }

  Scalar q_[kKeyLoads], k_[kKeyLoads], v_[kValueLoads];
};

}  // namespace ebbtide::delta
