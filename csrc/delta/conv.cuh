// The causal convolution of one channel over a step's tokens, and the update of its history.
#pragma once

#include "delta/geometry.h"
#include "delta/sequence.cuh"

namespace ebbtide::delta {

// One thread, which must be the channel's only reader and writer. Writes silu(conv) of token t to
// staged[t * staged_stride].
//
// Of history followed by new inputs, decode keeps the last width - 1. Verify drops only the oldest,
// so that the next step can start at the column of its accepted count.
__device__ inline void convolve_channel(const Params& p, const Conv& conv, const Sequence& sequence,
                                        int channel, const char* x, int64_t x_stride, float* staged,
                                        int staged_stride) {
  constexpr int kHistory = kMaxConvWidth - 1;
  constexpr int kBatch = 4;                       // inputs in flight
  const int unused = kMaxConvWidth - conv.width;  // leading taps of a narrower kernel, held at 0
  const int64_t column_stride = conv.state.stride[2];
  char* history = conv.state.at(sequence.first_slot, channel);

  Loaded past[kHistory], taps[kMaxConvWidth], inputs[kBatch];
  const char* oldest = history + (sequence.start_column - unused) * column_stride;
#pragma unroll
  for (int i = 0; i < kHistory; ++i) {
    past[i] = Loaded(oldest + i * column_stride, conv.state.dtype, i >= unused);
  }
  const auto load_inputs = [&](int begin) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i, x += x_stride) {
      inputs[i] = Loaded(x, p.q.dtype, begin + i < sequence.length);
    }
  };
  load_inputs(0);
  const char* first_tap = conv.weight.at(channel) - unused * conv.weight.stride[1];
#pragma unroll
  for (int i = 0; i < kMaxConvWidth; ++i) {
    taps[i] = Loaded(first_tap + i * conv.weight.stride[1], conv.weight.dtype, i >= unused);
  }
  const Loaded bias(conv.bias.at(channel), conv.bias.dtype, bool(conv.bias));

  // `column` is where the next value goes in the new history; values before column 0 drop out.
  int column = -unused - (p.store == Store::kSlotPerToken ? 1 : sequence.length);
  history += column * column_stride;
  const auto remember = [&](float value) {
    if (column++ >= 0) store_float(history, conv.state.dtype, value);
    history += column_stride;
  };

  float window[kMaxConvWidth], weight[kMaxConvWidth];
#pragma unroll
  for (int i = 0; i < kMaxConvWidth; ++i) weight[i] = taps[i].value();
#pragma unroll
  for (int i = 0; i < kHistory; ++i) window[i + 1] = past[i].value();
  ++column, history += column_stride;  // the oldest value never stays
#pragma unroll
  for (int i = 1; i < kHistory; ++i) remember(window[i + 1]);

#pragma unroll 1
  for (int begin = 0;;) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (begin + i == sequence.length) return;
#pragma unroll
      for (int tap = 0; tap < kHistory; ++tap) window[tap] = window[tap + 1];
      window[kHistory] = inputs[i].value();
      float sum = bias.value();
#pragma unroll
      for (int tap = 0; tap < kMaxConvWidth; ++tap) sum = fmaf(weight[tap], window[tap], sum);
      staged[(begin + i) * staged_stride] = silu(sum);
      remember(window[kHistory]);
    }
    begin += kBatch;
    if (begin == sequence.length) return;
    load_inputs(begin);
  }
}

}  // namespace ebbtide::delta
