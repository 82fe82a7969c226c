// Per-token work that is done once for a CTA and left in shared memory: gates and the L2 norm.
#pragma once

#include "delta/params.h"
#include "delta/tile.cuh"

namespace ebbtide::delta {

constexpr float kL2Epsilon = 1e-6f;

// One thread fills one position of `staged`.
template <typename Tile>
__device__ inline void stage_gate(typename Tile::Gates& staged, const Params& p, int token,
                                  int key_head, int member, int position) {
  const Gates& gates = p.gates;
  const int channel = Tile::kGateChannels > 1 ? Tile::channel_at(position) : 0;
  const int head = key_head * p.group + member;
  const Loaded g(gates.g.at(token, key_head, member, channel), gates.g.dtype);
  const Loaded b(gates.beta.at(token, key_head, member), gates.beta.dtype);
  const Loaded a_log(gates.a_log.at(head), gates.a_log.dtype, bool(gates.a_log));
  const Loaded bias(gates.dt_bias.at(head, channel), gates.dt_bias.dtype, bool(gates.dt_bias));

  float log_decay = g.value(), beta = b.value();
  if (gates.a_log) {
    const float rate = expf(a_log.value()), x = log_decay + bias.value();
    log_decay = gates.bounded ? gates.lower_bound * sigmoid(rate * x) : -rate * softplus(x);
    beta = sigmoid(beta);
  }
  staged.decay[position] = expf(log_decay);
  if (position == 0) staged.beta = beta * gates.beta_scale;
}

// A warp's running sums over one token's q and k.
struct KeySums {
  float qq = 0.f, kk = 0.f, qk = 0.f;

  __device__ void add(float q, float k) { qq += q * q, kk += k * k, qk += q * k; }

  template <int KeyDim>
  __device__ void stage(TokenKeys<KeyDim>& keys, const Params& p) const {
    const float q_norm = segment_sum(qq), k_norm = segment_sum(kk), q_dot_k = segment_sum(qk);
    if (threadIdx.x % kWarpSize != 0) return;
    keys.q_scale = p.l2_norm ? p.scale * rsqrtf(q_norm + kL2Epsilon) : p.scale;
    keys.k_scale = p.l2_norm ? rsqrtf(k_norm + kL2Epsilon) : 1.f;
    keys.q_dot_k = q_dot_k;
  }
};

}  // namespace ebbtide::delta
