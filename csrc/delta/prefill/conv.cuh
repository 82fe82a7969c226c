// The causal conv and SiLU over a prompt. A warp takes 16 tokens of 128 channels at a time.
#pragma once

#include "common/vec4.cuh"
#include "delta/sequence.cuh"

namespace ebbtide::delta {

constexpr int kConvTokens = 16;
constexpr int kConvHistory = kMaxConvWidth - 1;

template <typename T>
using ConvRows = Vec4<T>[kConvHistory + kConvTokens];

struct Prompt {
  Sequence sequence;
  Checkpoint checkpoint;
  bool resumes;

  // The two points at which states are stored: 0 is the checkpoint, and 1 the last token.
  __device__ Checkpoint end(int which) const {
    return which == 0 ? checkpoint : Checkpoint{sequence.length, sequence.start_slot};
  }
};

// A channel's input at a sequence's first token.
struct PromptInput {
  const char* first;
  int64_t token_stride, channel_stride;
};

// The conv's channels are ordered q | k | v.
__device__ inline PromptInput prompt_input(const Params& p, const Sequence& sequence, int channel) {
  const int keys = p.key_heads * p.key_dim;
  if (channel >= 2 * keys) {
    const int head = (channel - 2 * keys) / p.value_dim,
              column = (channel - 2 * keys) % p.value_dim;
    return {p.v.at(sequence.first_token, head / p.group, head % p.group, column), p.v.stride[0],
            p.v.stride[3]};
  }
  const auto of = [&](const View<3>& x, int index) -> PromptInput {
    return {x.at(sequence.first_token, index / p.key_dim, index % p.key_dim), x.stride[0],
            x.stride[2]};
  };
  return channel < keys ? of(p.q, channel) : of(p.k, channel - keys);
}

// 128 channels' weights and history, in shared memory. A narrower conv has zeros for its first
// taps.
struct ConvBlock {
  using Row = float[kRowChannels];

  alignas(16) Row taps[kMaxConvWidth];
  Row bias, history[kConvHistory];

  // One warp convolves the tokens from `offset` in their sequence. `rows` has the lane's inputs,
  // starting three tokens earlier, and output(t, values) takes the results. It goes from the last
  // token to the first, so the earliest inputs are needed last.
  template <typename T, typename Output>
  __device__ void convolve(int offset, const ConvRows<T>& rows, Output output) const {
    Floats weights[kMaxConvWidth], first, x[kConvHistory + kConvTokens];
    const auto widen = [&](int row) {
      rows[row].widen(x[row]);
      if (row < kConvHistory && offset + row < kConvHistory) read(x[row], history[offset + row]);
    };
#pragma unroll
    for (int i = 0; i < kMaxConvWidth; ++i) read(weights[i], taps[i]);
    read(first, bias);
#pragma unroll
    for (int i = kConvHistory - 1; i >= 0; --i) widen(kConvTokens + i);
#pragma unroll
    for (int t = kConvTokens - 1; t >= 0; --t) {
      widen(t);
      Floats results;
#pragma unroll
      for (int c = 0; c < kLaneChannels; ++c) {
        float sum = first[c];
#pragma unroll
        for (int i = 0; i < kMaxConvWidth; ++i) sum = fmaf(weights[i][c], x[t + i][c], sum);
        results[c] = silu<fast_sigmoid>(sum);
      }
      output(t, results);
    }
  }

  __device__ static void read(Floats& values, const Row& row) {
    reinterpret_cast<const Vec4<float>*>(row)[threadIdx.x % kWarpSize].widen(values);
  }
};

// Fills one channel of a block, in two steps so that all the loads are in flight together.
class ConvStager {
 public:
  __device__ void fetch_weights(const Conv& conv, int channel) {
    channel_ = channel;
#pragma unroll
    for (int i = 0; i < kMaxConvWidth; ++i) {
      if (i >= unused(conv))
        taps_[i].fetch(conv.weight.at(channel, i - unused(conv)), conv.weight.dtype);
    }
    if (conv.bias) bias_.fetch(conv.bias.at(channel), conv.bias.dtype);
  }

  __device__ void stage_weights(const Conv& conv, ConvBlock& block, int index) const {
#pragma unroll
    for (int i = 0; i < kMaxConvWidth; ++i)
      block.taps[i][index] = taps_[i].value(conv.weight.dtype);
    block.bias[index] = bias_.value(conv.bias.dtype);
  }

  __device__ void fetch_history(const Params& p, const Conv& conv, const Prompt& prompt) {
    const PromptInput input = prompt_input(p, prompt.sequence, channel_);
#pragma unroll
    for (int i = 0; i < kConvHistory; ++i) {
      if (prompt.resumes && i >= unused(conv))
        old_[i].fetch(column(conv, prompt.sequence.start_slot, i), conv.state.dtype);
#pragma unroll
      for (int end = 0; end < kEnds; ++end) {
        const int t = prompt.end(end).offset - kConvHistory + i;
        if (t >= 0) latest_[end][i].fetch(input.first + t * input.token_stride, p.q.dtype);
      }
    }
  }

  // This also writes the new histories to the pool, so only one thread of a launch may fetch a
  // channel's old history.
  __device__ void stage_history(const Params& p, const Conv& conv, const Prompt& prompt,
                                ConvBlock& block, int index) const {
#pragma unroll
    for (int i = 0; i < kConvHistory; ++i)
      block.history[i][index] = old_[i].value(conv.state.dtype);
#pragma unroll
    for (int end = 0; end < kEnds; ++end) {
      const auto [offset, slot] = prompt.end(end);
#pragma unroll
      for (int i = 0; i < kConvHistory; ++i) {
        if (offset == 0 || i < unused(conv)) continue;
        store_float(column(conv, slot, i), conv.state.dtype,
                    offset + i < kConvHistory ? block.history[offset + i][index]
                                              : latest_[end][i].value(p.q.dtype));
      }
    }
  }

 private:
  static constexpr int kEnds = 2;

  __device__ static int unused(const Conv& conv) { return kMaxConvWidth - conv.width; }

  __device__ char* column(const Conv& conv, int slot, int i) const {
    return conv.state.at(slot, channel_, i - unused(conv));
  }

  Scalar taps_[kMaxConvWidth], bias_, old_[kConvHistory], latest_[kEnds][kConvHistory];
  int channel_;
};

}  // namespace ebbtide::delta
