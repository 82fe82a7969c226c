// The prefill's conv, as a kernel of its own ahead of the recurrence.
//
// Grid: one CTA for each block of 128 channels in each tile of a sequence's tokens.
#include "common/launch.cuh"
#include "delta/kernels.h"
#include "delta/prefill/conv.cuh"

namespace ebbtide::delta {
namespace {

constexpr int kThreads = kRowChannels;
constexpr int kTileTokens = kThreads / kWarpSize * kConvTokens;

template <typename T, typename Out>
__global__ void __launch_bounds__(kThreads)
    conv_kernel(const __grid_constant__ Params p, const __grid_constant__ Prefill prefill,
                const __grid_constant__ Conv conv, const int channels, Out* const out) {
  __shared__ ConvBlock block;
  ptx::wait_for_previous_kernel();
  const unsigned blocks = ceil_div(channels, kRowChannels);
  const auto [sequence, tile_offset] = find_token_tile<kTileTokens>(p.routing, blockIdx.x / blocks);
  if (tile_offset >= sequence.length || sequence.start_slot == kNoSlot) return;

  const int first_channel = blockIdx.x % blocks * kRowChannels;
  const int channel = first_channel + threadIdx.x % kWarpSize * kLaneChannels;
  const int offset = tile_offset + threadIdx.x / kWarpSize * kConvTokens;
  const int left = channel < channels ? sequence.length - offset : 0;
  ConvRows<T> rows;
  if (left > 0) {
    const auto [first, token_stride, channel_stride] = prompt_input(p, sequence, channel);
    load_rows(rows, first + (offset - kConvHistory) * token_stride, token_stride, channel_stride,
              kConvHistory - offset, kConvHistory + left);
  }
  if (const int own = first_channel + threadIdx.x; own < channels) {
    ConvStager stager;
    stager.fetch_weights(conv, own);
    if (tile_offset == 0) {
      const Prompt prompt{sequence, checkpoint_of(p.routing, prefill, sequence),
                          has_initial_state(prefill, sequence)};
      stager.fetch_history(p, conv, prompt);
      stager.stage_history(p, conv, prompt, block, threadIdx.x);
    }
    stager.stage_weights(conv, block, threadIdx.x);
  }
  __syncthreads();
  if (left <= 0) return;

  Out* const results = out + int64_t{sequence.first_token + offset} * channels + channel;
  block.convolve<T>(offset, rows, [&](int t, const Floats& values) {
    ptx::store_words_if(t < left, results + int64_t{t} * channels,
                        Vec4<Out>::rounded(values).words);
  });
}

}  // namespace

cudaError_t run_prompt_conv(const Params& p, const Prefill& prefill, const Conv& conv, void* out,
                            const Device& device, cudaStream_t stream) {
  const int channels = conv_channels(p);
  const int64_t ctas = count_token_tiles<kTileTokens>(p.routing) * ceil_div(channels, kRowChannels);
  if (ctas > INT_MAX) return cudaErrorInvalidConfiguration;
  const Launch shape{.grid = dim3(ctas),
                     .threads = kThreads,
                     .dependent = arch_for(device.compute).dependent_launch};
  return with_float_type(p.q.dtype, [&]<typename T>() {
    using Out = std::conditional_t<std::is_same_v<T, __nv_bfloat16>, T, float>;
    return launch(conv_kernel<T, Out>, shape, stream, p, prefill, conv, channels,
                  static_cast<Out*>(out));
  });
}

}  // namespace ebbtide::delta
