// One channel's conv.
#pragma once

#include "common/numeric.cuh"
#include "common/step.h"

namespace ebbtide::mamba::prefill {

// A narrower conv has zeros for its first taps.
struct Taps {
  static constexpr int kCount = kMaxConvWidth + 1;

  float values[kCount];  // the weights, and then the bias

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
    for (int i = 0; i < kMaxConvWidth; ++i) taps.values[i] = weights[i].value(conv.weight.dtype);
    taps.values[kMaxConvWidth] = bias.value(conv.bias.dtype);
    return taps;
  }

  // Takes the token's input and the three before it, oldest first.
  __device__ float operator()(float x0, float x1, float x2, float x3) const {
    const auto& [w0, w1, w2, w3, bias] = values;
    const float sum = fmaf(w3, x3, fmaf(w2, x2, fmaf(w1, x1, fmaf(w0, x0, bias))));
    return silu<fast_sigmoid>(sum);
  }
};

}  // namespace ebbtide::mamba::prefill
