// One channel's conv.
#pragma once

#include "common/numeric.cuh"
#include "common/step.h"

namespace ebbtide::mamba::prefill {

// A narrower conv has zeros for its first taps.
struct alignas(16) Taps {
  float weights[kMaxConvWidth], bias;

  __device__ static Taps of(const Conv& conv, int channel) {
    const int unused = kMaxConvWidth - conv.width;
    Scalar weights[kMaxConvWidth], bias;
#pragma unroll
    for (int i = 0; i < kMaxConvWidth; ++i) {
      if (i >= unused) weights[i].fetch(conv.weight.at(channel, i - unused), conv.weight.dtype);
    }
    if (conv.bias) bias.fetch(conv.bias.at(channel), conv.bias.dtype);
    Taps taps;
#pragma unroll
    for (int i = 0; i < kMaxConvWidth; ++i) taps.weights[i] = weights[i].value(conv.weight.dtype);
    taps.bias = bias.value(conv.bias.dtype);
    return taps;
  }

  // Takes the token's input and the three before it, oldest first.
  __device__ float operator()(float x0, float x1, float x2, float x3) const {
    const float sum = fmaf(weights[3], x3,
                           fmaf(weights[2], x2, fmaf(weights[1], x1, fmaf(weights[0], x0, bias))));
    return silu<fast_sigmoid>(sum);
  }
};

}  // namespace ebbtide::mamba::prefill
