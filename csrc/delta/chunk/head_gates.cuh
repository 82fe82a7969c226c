// GDN's gates for a chunk, by one warp. A lane takes two neighbouring tokens.
#pragma once

#include "delta/chunk/fragments.cuh"
#include "delta/chunk/work.cuh"
#include "delta/gates.cuh"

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

  __device__ HeadGates(const Params& p, const Work<kTokens>& work) : gates_(p.gates), work_(work) {
    Scalar a_log, bias;
    if (gates_.a_log) a_log.fetch(gates_.a_log.at(work.head), gates_.a_log.dtype);
    if (gates_.dt_bias) bias.fetch(gates_.dt_bias.at(work.head), gates_.dt_bias.dtype);
    fetch(work.walk[0]);
    rate_ = expf(a_log.value(gates_.a_log.dtype)), bias_ = bias.value(gates_.dt_bias.dtype);
  }

  // For each chunk in turn. The next one's loads are on their way while this one is worked out.
  // Tokens past the chunk's end neither decay nor write.
  __device__ Values advance(Span span, Span next) {
    // A decay below this is 0 in fp32. Without the limit, it would swamp the later ones in the sum.
    constexpr float kLowest = -128.f;
    Values values;
    auto& [log_decay, beta] = values;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      log_decay[i] = g_[i].value(gates_.g.dtype), beta[i] = beta_[i].value(gates_.beta.dtype);
    }
    fetch(next);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (gates_.a_log) {
        log_decay[i] = log_decay_of(gates_, rate_, log_decay[i] + bias_),
        beta[i] = sigmoid(beta[i]);
      }
      log_decay[i] *= kLog2e, beta[i] *= gates_.beta_scale;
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

  __device__ void fetch(Span span) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (token(i) >= span.count) continue;
      const int t = span.first_token + token(i);
      g_[i].fetch(gates_.g.at(t, work_.key_head, work_.member), gates_.g.dtype);
      beta_[i].fetch(gates_.beta.at(t, work_.key_head, work_.member), gates_.beta.dtype);
    }
  }

  const Gates& gates_;
  const Work<kTokens>& work_;
  Scalar g_[2], beta_[2];
  float rate_, bias_;
};

}  // namespace ebbtide::delta::chunk
