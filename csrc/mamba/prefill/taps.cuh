// One channel's conv.
#pragma once

#include "common/numeric.cuh"
#include "common/step.h"

namespace ebbtide::mamba::prefill {

// A narrower conv has zeros for its first taps.
struct Taps {
  float weights[kMaxConvWidth], bias;

  // Takes the token's input and the three before it, oldest first.
  __device__ float operator()(float x0, float x1, float x2, float x3) const {
    const float sum = fmaf(weights[3], x3,
                           fmaf(weights[2], x2, fmaf(weights[1], x1, fmaf(weights[0], x0, bias))));
    return silu<fast_sigmoid>(sum);
  }
};

// Loads in two steps, so that several channels' loads are in flight together.
class TapLoader {
 public:
  __device__ void fetch(const Conv& conv, int channel) {
    const int unused = kMaxConvWidth - conv.width;
#pragma unroll
    for (int i = 0; i < kMaxConvWidth; ++i) {
      if (i >= unused) weights_[i].fetch(conv.weight.at(channel, i - unused), conv.weight.dtype);
    }
    if (conv.bias) bias_.fetch(conv.bias.at(channel), conv.bias.dtype);
  }

  __device__ Taps taps(const Conv& conv) const {
    Taps taps;
#pragma unroll
    for (int i = 0; i < kMaxConvWidth; ++i) taps.weights[i] = weights_[i].value(conv.weight.dtype);
    taps.bias = bias_.value(conv.bias.dtype);
    return taps;
  }

 private:
  Scalar weights_[kMaxConvWidth], bias_;
};

}  // namespace ebbtide::mamba::prefill
