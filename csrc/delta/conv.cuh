// The causal convolution of one channel over a step's tokens, and the update of its history.
#pragma once

#include "delta/geometry.h"
#include "delta/sequence.cuh"

namespace ebbtide::delta {

// A channel's number among all of q | k | v, and its input at a sequence's first token.
struct ConvInput {
  int channel;
  const char* x;
  int64_t x_stride;
};

// `key` counts through the head's q and then its k.
__device__ inline ConvInput key_input(const Params& p, int key_dim, const Sequence& sequence,
                                      int key_head, int key) {
  const bool is_k = key >= key_dim;
  const int token = sequence.first_token, within = key & (key_dim - 1);
  return {((is_k ? p.key_heads : 0) + key_head) * key_dim + within,
          is_k ? p.k.at(token, key_head, within) : p.q.at(token, key_head, within),
          is_k ? +p.k.stride[0] : +p.q.stride[0]};  // as values, so p stays in registers
}

__device__ inline ConvInput value_input(const Params& p, int key_dim, const Sequence& sequence,
                                        int key_head, int member, int column) {
  return {2 * p.key_heads * key_dim + (key_head * p.group + member) * p.value_dim + column,
          p.v.at(sequence.first_token, key_head, member, column), p.v.stride[0]};
}

// One thread, which must be the channel's only reader and writer.
class ConvChannel {
 public:
  // Starts the loads.
  __device__ void fetch(const Params& p, const Conv& conv, const Sequence& sequence,
                        const ConvInput& input) {
    const int channel = input.channel;
    const int unused = unused_taps(conv);
    const int64_t column_stride = conv.state.stride[2];
    history_ = conv.state.at(sequence.first_slot, channel);
    const char* oldest = history_ + (sequence.start_column - unused) * column_stride;
#pragma unroll
    for (int i = 0; i < kHistory; ++i) {
      if (i >= unused) past_[i].fetch(oldest + i * column_stride, conv.state.dtype);
    }
    x_ = input.x, x_stride_ = input.x_stride;
    fetch_inputs(p, sequence.length);
    const char* first_tap = conv.weight.at(channel) - unused * conv.weight.stride[1];
#pragma unroll
    for (int i = 0; i < kMaxConvWidth; ++i) {
      if (i >= unused) taps_[i].fetch(first_tap + i * conv.weight.stride[1], conv.weight.dtype);
    }
    if (conv.bias) bias_.fetch(conv.bias.at(channel), conv.bias.dtype);
  }

  // Writes silu(conv) of token t to staged[t * staged_stride].
  //
  // Of history followed by new inputs, decode keeps the last width - 1. Verify drops only the
  // oldest, so that the next step can start at the column of its accepted count.
  __device__ void run(const Params& p, const Conv& conv, int length, float* staged,
                      int staged_stride) {
    // `column` is where the next value goes in the new history; values before column 0 drop out.
    // The oldest value never stays, so the count starts after it.
    const int64_t column_stride = conv.state.stride[2];
    int column = 1 - unused_taps(conv) - (p.store == Store::kSlotPerToken ? 1 : length);
    char* history = history_ + column * column_stride;
    const auto remember = [&](float value) {
      if (column++ >= 0) store_float(history, conv.state.dtype, value);
      history += column_stride;
    };

    float window[kMaxConvWidth], weight[kMaxConvWidth];
#pragma unroll
    for (int i = 0; i < kMaxConvWidth; ++i) weight[i] = taps_[i].value(conv.weight.dtype);
#pragma unroll
    for (int i = 0; i < kHistory; ++i) window[i + 1] = past_[i].value(conv.state.dtype);
#pragma unroll
    for (int i = 1; i < kHistory; ++i) remember(window[i + 1]);

#pragma unroll 1
    for (int left = length;;) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i, staged += staged_stride) {
#pragma unroll
        for (int tap = 0; tap < kHistory; ++tap) window[tap] = window[tap + 1];
        window[kHistory] = inputs_[i].value(p.q.dtype);
        float sum = bias_.value(conv.bias.dtype);
#pragma unroll
        for (int tap = 0; tap < kMaxConvWidth; ++tap) {
          if (tap >= unused_taps(conv)) sum = fmaf(weight[tap], window[tap], sum);
        }
        *staged = silu(sum);
        remember(window[kHistory]);
        if (--left == 0) return;
      }
      fetch_inputs(p, left);
    }
  }

 private:
  static constexpr int kHistory = kMaxConvWidth - 1;
  static constexpr int kBatch = 4;  // inputs in flight

  // The leading taps that a narrower kernel lacks.
  __device__ static int unused_taps(const Conv& conv) { return kMaxConvWidth - conv.width; }

  __device__ void fetch_inputs(const Params& p, int left) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i, x_ += x_stride_) {
      if (i < left) inputs_[i].fetch(x_, p.q.dtype);
    }
  }

  Scalar past_[kHistory], taps_[kMaxConvWidth], inputs_[kBatch], bias_;
  char* history_;
  const char* x_;
  int64_t x_stride_;
};

}  // namespace ebbtide::delta
