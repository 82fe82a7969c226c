// GDN's gates for a chunk, computed by one warp. A lane takes two neighbouring tokens.
#pragma once

#include "delta/gates.cuh"
#include "delta/prefill/chunk/fragments.cuh"
#include "delta/prefill/chunk/work.cuh"

namespace ebbtide::delta::chunk {

class HeadGates {
  static constexpr int kTokens = chunk_tokens(false);
  static_assert(kTokens == 2 * kWarpSize);

 public:
  struct Values {
    float log_decay[2];  // in base 2, from the chunk's start
    float beta[2];

    template <typename Stage>
    __device__ void store(Stage& stage) const {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        stage.log_decay[token(i)] = log_decay[i], stage.beta[token(i)] = beta[i];
      }
    }
  };

  __device__ HeadGates(const Params& p, const Work<kTokens>& work)
      : gates_(p.gates), g_(of_head(gates_.g, work)), beta_(of_head(gates_.beta, work)) {
    Scalar a_log, bias;
    if (gates_.a_log) a_log.fetch(gates_.a_log.at(work.head), gates_.a_log.dtype);
    if (gates_.dt_bias) bias.fetch(gates_.dt_bias.at(work.head), gates_.dt_bias.dtype);
    fetch(work.range[0]);
    rate_ = expf(a_log.value(gates_.a_log.dtype)), bias_ = bias.value(gates_.dt_bias.dtype);
  }

  // Returns the gates of `span`, and starts the loads of `next`. Call it for each chunk in order.
  // Tokens past the chunk's end get no decay and a beta of 0.
  __device__ Values advance(Span span, Span next) {
    // A log decay below this is 0 in fp32. Unclamped, it would swamp later ones in the prefix sum.
    constexpr float kLowest = -128.f;
    Values values;
    auto& [log_decay, beta] = values;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      log_decay[i] = next_g_[i].value(g_.dtype), beta[i] = next_beta_[i].value(beta_.dtype);
    }
    if (next.count > 0) fetch(next);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      log_decay[i] = in_base_2(log_decay[i]);
      beta[i] = (gates_.a_log ? sigmoid(beta[i]) : beta[i]) * gates_.beta_scale;
      if (log_decay[i] < kLowest) log_decay[i] = kLowest;
      if (token(i) >= span.count) log_decay[i] = beta[i] = 0.f;
    }

    float sum = log_decay[0] + log_decay[1];
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const float earlier = __shfl_up_sync(kAllLanes, sum, distance);
      if (lane_index() >= distance) sum += earlier;
    }
    const float before = __shfl_up_sync(kAllLanes, sum, 1);
    if (lane_index() > 0) log_decay[0] += before;
    log_decay[1] = sum;
    return values;
  }

 private:
  __device__ static int token(int i) { return 2 * lane_index() + i; }

  template <int Rank>
  __device__ static View<1> of_head(const View<Rank>& view, const Work<kTokens>& work) {
    return {view.at(0, work.key_head, work.member), {view.stride[0]}, view.dtype};
  }

  __device__ void fetch(Span span) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int t = span.first_token + min(token(i), span.count - 1);
      next_g_[i].fetch(g_.at(t), g_.dtype), next_beta_[i].fetch(beta_.at(t), beta_.dtype);
    }
  }

  // A token's log decay, in base 2.
  __device__ float in_base_2(float g) const {
    if (!gates_.a_log) return g * kLog2e;
    if (gates_.bounded) return gates_.lower_bound * kLog2e * sigmoid(rate_ * (g + bias_));
    return -rate_ * softplus_in_base_2((g + bias_) * kLog2e);
  }

  const Gates& gates_;
  const View<1> g_, beta_;
  Scalar next_g_[2], next_beta_[2];
  float rate_, bias_;
};

}  // namespace ebbtide::delta::chunk
