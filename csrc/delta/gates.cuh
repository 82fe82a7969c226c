// A token's gates and L2 norm.
#pragma once

#include "common/numeric.cuh"
#include "delta/params.h"

namespace ebbtide::delta {

constexpr float kL2Epsilon = 1e-6f;

struct GateValues {
  float log_decay;
  float beta;  // before beta_scale
};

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
      const float x = log_decay + bias_.value(gates.dt_bias.dtype);
      log_decay = gates.bounded ? gates.lower_bound * sigmoid(rate * x) : -rate * softplus(x);
      beta = sigmoid(beta);
    }
    return {log_decay, beta};
  }

 private:
  Scalar g_, beta_, a_log_, bias_;
};

// The output norm's gate.
template <float Sigmoid(float) = sigmoid>
__device__ inline float gate_of(const Norm& norm, float z) {
  return norm.sigmoid_gate ? Sigmoid(z) : silu<Sigmoid>(z);
}

// What q and k are multiplied by, given their sums of squares.
__device__ inline float q_scale_of(const Params& p, float squares) {
  return p.l2_norm ? p.scale * rsqrtf(squares + kL2Epsilon) : p.scale;
}

__device__ inline float k_scale_of(const Params& p, float squares) {
  return p.l2_norm ? rsqrtf(squares + kL2Epsilon) : 1.f;
}

}  // namespace ebbtide::delta
