// A token's gates and norms.
#pragma once

#include "common/numeric.cuh"
#include "delta/params.h"

namespace ebbtide::delta {

constexpr float kL2Epsilon = 1e-6f;

struct GateValues {
  float log_decay;
  float beta;  // before beta_scale
};

// The log of the decay, for a raw gate `x` that includes its bias.
template <float Sigmoid(float) = sigmoid, float Softplus(float) = softplus>
__device__ inline float log_decay_of(const Gates& gates, float rate, float x) {
  return gates.bounded ? gates.lower_bound * Sigmoid(rate * x) : -rate * Softplus(x);
}

// One channel of one head's gates at one token.
class GateInputs {
 public:
  __device__ void fetch(const Params& p, int token, int key_head, int member, int channel) {
    const Gates& gates = p.gates;
    const int head = key_head * p.group + member;
    g_.fetch(gates.g.at(token, key_head, member, channel), gates.g.dtype);
    beta_.fetch(gates.beta.at(token, key_head, member), gates.beta.dtype);
    if (gates.a_log) a_log_.fetch(gates.a_log.at(head), gates.a_log.dtype);
    if (gates.dt_bias) bias_.fetch(gates.dt_bias.at(head, channel), gates.dt_bias.dtype);
  }

  __device__ GateValues values(const Gates& gates) const {
    float log_decay = g_.value(gates.g.dtype), beta = beta_.value(gates.beta.dtype);
    if (gates.a_log) {
      const float rate = expf(a_log_.value(gates.a_log.dtype));
      log_decay = log_decay_of(gates, rate, log_decay + bias_.value(gates.dt_bias.dtype));
      beta = sigmoid(beta);
    }
    return {log_decay, beta};
  }

 private:
  Scalar g_, beta_, a_log_, bias_;
};

// One channel's decays at each token of a step.
template <int Tokens>
class ChannelDecays {
 public:
  __device__ void fetch(const Gates& gates, const char* g, int length, int head, int channel) {
#pragma unroll
    for (int t = 0; t < Tokens; ++t, g += gates.g.stride[0]) {
      if (t < length) g_[t].fetch(g, gates.g.dtype);
    }
    if (gates.a_log) a_log_.fetch(gates.a_log.at(head), gates.a_log.dtype);
    if (gates.dt_bias) bias_.fetch(gates.dt_bias.at(head, channel), gates.dt_bias.dtype);
  }

  __device__ void values(const Gates& gates, float (&decays)[Tokens]) const {
#pragma unroll
    for (int t = 0; t < Tokens; ++t) decays[t] = g_[t].value(gates.g.dtype);
    if (gates.a_log) {
      const float rate = expf(a_log_.value(gates.a_log.dtype));
      const float bias = bias_.value(gates.dt_bias.dtype);
      const auto activate = [&] {
#pragma unroll
        for (float& g : decays)
          g = log_decay_of<fast_sigmoid, fast_softplus>(gates, rate, g + bias);
      };
      gates.bounded ? activate() : activate();  // Each branch compiles only its own formula.
    }
#pragma unroll
    for (float& g : decays) g = decay_from_log<true>(g);
  }

 private:
  Scalar g_[Tokens], a_log_, bias_;
};

// The output norm's gate.
template <float Sigmoid(float) = sigmoid>
__device__ inline float gate_of(const Norm& norm, float z) {
  return norm.sigmoid_gate ? Sigmoid(z) : silu<Sigmoid>(z);
}

// If a row's sum of squares overflows, the norm recomputes it from the values times this factor.
constexpr float kNormShrink = 0x1p-70f;

// The RMS norm's factor for the lane's row of `size` values. The whole warp must call this.
// sum_squares(unit) gives the sum of the squares of the row's values times `unit`.
template <typename SumSquares>
__device__ inline float norm_factor(const Norm& norm, int size, SumSquares sum_squares) {
  const float factor = rsqrtf(__fdividef(sum_squares(1.f), size) + norm.eps);
  if (!__any_sync(kAllLanes, factor == 0)) [[likely]]
    return factor;
  const float shrunk = rsqrtf(__fdividef(sum_squares(kNormShrink), size));
  return factor == 0 ? kNormShrink * shrunk : factor;
}

// The L2 norm's factor. It is NaN if the sum overflowed, since zeros would pass for a result.
__device__ inline float inverse_length(float squares) {
  return fmaf(0.f, squares, rsqrtf(squares + kL2Epsilon));
}

// What a deferred step's solve needs of a token.
struct alignas(16) TokenFactors {
  float q_scale, k_scale, beta;
  float decay;  // since the step began; 1 where it differs by channel
};

// What q and k are multiplied by, given their sums of squares.
__device__ inline float q_scale_of(const Params& p, float squares) {
  return p.l2_norm ? p.scale * inverse_length(squares) : p.scale;
}

__device__ inline float k_scale_of(const Params& p, float squares) {
  return p.l2_norm ? inverse_length(squares) : 1.f;
}

}  // namespace ebbtide::delta
