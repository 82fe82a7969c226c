// The prefill's first kernel. It copies the conv's taps, as fp32, and each sequence's history to
// the workspace, where many CTAs read them. It writes the new histories to the pool.
//
// Grid: (blocks of channels, sequences). A thread takes one channel.
#pragma once

#include "mamba/prefill/workspace.cuh"

namespace ebbtide::mamba::prefill {

// The conv's channels are ordered x | B | C.
__device__ inline View<1> channel_inputs(const Prefill& p, int first_token, int channel) {
  const auto [groups, group_heads, dim, dstate] = p.sizes;
  const auto of = [&](const View<3>& tensor, int index, int size) -> View<1> {
    return {tensor.at(first_token, index / size, index % size), {tensor.stride[0]}, tensor.dtype};
  };
  const int in_b = channel - groups * group_heads * dim, in_c = in_b - groups * dstate;
  return in_b < 0   ? of(p.x, channel, dim)
         : in_c < 0 ? of(p.b, in_b, dstate)
                    : of(p.c, in_c, dstate);
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    history_kernel(const __grid_constant__ Prefill p, const __grid_constant__ Conv conv,
                   float* const taps, T* const histories) {
  ptx::wait_for_previous_kernel();
  const int channels = conv_channels(p.sizes), channel = blockIdx.x * kThreads + threadIdx.x;
  const Sequence sequence = load_sequence(p.routing, blockIdx.y);
  if (channel >= channels) return;
  if (blockIdx.y == 0) {
    const Taps own = Taps::of(conv, channel);
#pragma unroll
    for (int i = 0; i < Taps::kCount; ++i) taps[i * channels + channel] = own.values[i];
  }
  if (sequence.length == 0 || sequence.start_slot == kNoSlot) return;
  const Checkpoint ends[] = {own_checkpoint(p, sequence), {sequence.length, sequence.start_slot}};
  const View<1> inputs = channel_inputs(p, sequence.first_token, channel);
  const int unused = kMaxConvWidth - conv.width;
  const auto column = [&](int slot, int i) { return conv.state.at(slot, channel, i - unused); };
  const bool resumes = has_initial_state(p.prompts, sequence);

  Scalar earlier[kHistory], latest[2][kHistory];
#pragma unroll
  for (int i = 0; i < kHistory; ++i) {
    if (resumes && i >= unused) earlier[i].fetch(column(sequence.start_slot, i), conv.state.dtype);
#pragma unroll
    for (int end = 0; end < 2; ++end) {
      const int token = ends[end].offset - kHistory + i;
      if (token >= 0) latest[end][i].fetch(inputs.at(token), inputs.dtype);
    }
  }

  float old[kHistory];
#pragma unroll
  for (int i = 0; i < kHistory; ++i) {
    old[i] = earlier[i].value(conv.state.dtype);
    histories[(int64_t{sequence.index} * kHistory + i) * channels + channel] = T(old[i]);
  }
#pragma unroll
  for (int end = 0; end < 2; ++end) {
    const auto [offset, slot] = ends[end];
#pragma unroll
    for (int i = 0; i < kHistory; ++i) {
      if (offset == 0 || i < unused) continue;
      const int kept = offset + i;  // at least 1
      const float value = kept == 1   ? old[1]
                          : kept == 2 ? old[2]
                                      : latest[end][i].value(inputs.dtype);
      store_float(column(slot, i), conv.state.dtype, value);
    }
  }
}

}  // namespace ebbtide::mamba::prefill
