// The causal convolution of one channel over a step's tokens, and the update of its history.
#pragma once

#include "common/sequence.cuh"

namespace ebbtide {

// A channel's number in the conv, and its input at a sequence's first token.
struct ConvInput {
  int channel;
  const char* x;
  int64_t x_stride;
};

struct ConvStep {
  DType input_dtype;
  bool verifying;  // some of the tokens may be rejected
};

enum class ConvResults { kBoth, kOutputs, kHistory };

// One thread's conv of one channel. It overwrites the history, so any other thread that reads that
// history must have finished before run().
template <int MaxLength>
class ConvChannelFor {
 public:
  // Starts the loads.
  __device__ void fetch(ConvStep step, const Conv& conv, const Sequence& sequence,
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
    fetch_inputs(step, sequence.length);
    const char* first_tap = conv.weight.at(channel) - unused * conv.weight.stride[1];
#pragma unroll
    for (int i = 0; i < kMaxConvWidth; ++i) {
      if (i >= unused) taps_[i].fetch(first_tap + i * conv.weight.stride[1], conv.weight.dtype);
    }
    if (conv.bias) bias_.fetch(conv.bias.at(channel), conv.bias.dtype);
  }

  // Sends the new history to `scratch`, if there is one. Deferred steps call this after fetch().
  __device__ void use_scratch(const View<2>& scratch, int log_row, int channel) {
    if (scratch) history_ = scratch.at(log_row, channel);
  }

  // Writes silu(conv) of token t to staged[t * staged_stride].
  //
  // The new history is taken from the old one followed by the new inputs. Decode keeps the last
  // width - 1 values. Verify drops only the oldest, so that the next step can start at the column
  // of its accepted count.
  template <ConvResults Results = ConvResults::kBoth>
  __device__ void run(ConvStep step, const Conv& conv, int length, float* staged,
                      int staged_stride) {
    // `column` is where the next value goes in the new history; values before column 0 drop out.
    // The oldest value never stays, so the count starts after it.
    const int64_t column_stride = conv.state.stride[2];
    int column = 1 - unused_taps(conv) - (step.verifying ? 1 : length);
    char* history = history_ + column * column_stride;
    const auto remember = [&](float value) {
      if constexpr (Results == ConvResults::kOutputs) return;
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
        window[kHistory] = inputs_[i].value(step.input_dtype);
        float sum = bias_.value(conv.bias.dtype);
#pragma unroll
        for (int tap = 0; tap < kMaxConvWidth; ++tap) {
          if (tap >= unused_taps(conv)) sum = fmaf(weight[tap], window[tap], sum);
        }
        if constexpr (Results != ConvResults::kHistory) *staged = silu(sum);
        remember(window[kHistory]);
        if (--left == 0) return;
      }
      if constexpr (kBatch == MaxLength) return;
      fetch_inputs(step, left);
    }
  }

  // The outputs of all MaxLength tokens, with no branch. Those past the step's end mean nothing.
  __device__ void convolve(ConvStep step, const Conv& conv, float (&outputs)[MaxLength]) const {
    static_assert(kBatch == MaxLength);
#pragma unroll
    for (int t = 0; t < MaxLength; ++t) {
      float sum = bias_.value(conv.bias.dtype);
#pragma unroll
      for (int tap = 0, i = t; tap < kMaxConvWidth; ++tap, ++i) {
        const float input = i < kHistory ? past_[i].value(conv.state.dtype)
                                         : inputs_[i - kHistory].value(step.input_dtype);
        if (tap >= unused_taps(conv)) sum = fmaf(taps_[tap].value(conv.weight.dtype), input, sum);
      }
      outputs[t] = silu<fast_sigmoid>(sum);
    }
  }

  // Writes the history as run() does, with no branch.
  __device__ void write_history(ConvStep step, const Conv& conv, int length) const {
    static_assert(kBatch == MaxLength);
    const int64_t column_stride = conv.state.stride[2];
    int column = 1 - unused_taps(conv) - (step.verifying ? 1 : length);
    char* history = history_ + column * column_stride;
#pragma unroll
    for (int i = 1; i < kHistory; ++i, ++column, history += column_stride) {
      if (column >= 0) past_[i].store(history, conv.state.dtype);
    }
#pragma unroll
    for (int t = 0; t < MaxLength; ++t, ++column, history += column_stride) {
      if (column < 0 || t >= length) continue;
      if (step.input_dtype == conv.state.dtype) {
        inputs_[t].store(history, conv.state.dtype);
      } else {
        store_float(history, conv.state.dtype, inputs_[t].value(step.input_dtype));
      }
    }
  }

 private:
  static constexpr int kHistory = kMaxConvWidth - 1;
  static constexpr int kBatch = MaxLength <= 16 ? MaxLength : 4;  // inputs in flight

  // The number of leading taps that a conv narrower than kMaxConvWidth lacks.
  __device__ static int unused_taps(const Conv& conv) { return kMaxConvWidth - conv.width; }

  __device__ void fetch_inputs(ConvStep step, int left) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i, x_ += x_stride_) {
      if (i < left) inputs_[i].fetch(x_, step.input_dtype);
    }
  }

  Scalar past_[kHistory], taps_[kMaxConvWidth], inputs_[kBatch], bias_;
  char* history_;
  const char* x_;
  int64_t x_stride_;
};

using ConvChannel = ConvChannelFor<kMaxTokens>;

}  // namespace ebbtide
