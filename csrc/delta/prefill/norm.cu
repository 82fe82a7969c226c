// The prefill's gated RMS norm, as a kernel of its own after the recurrence.
//
// Grid: one CTA for every kWarps value heads in each tile of a sequence's tokens. A warp takes one
// head.
#include "common/launch.cuh"
#include "common/vec4.cuh"
#include "delta/gates.cuh"
#include "delta/geometry.h"
#include "delta/kernels.h"
#include "delta/sequence.cuh"

namespace ebbtide::delta {
namespace {

constexpr int kWarps = 4;
constexpr int kTileTokens = 8;

template <typename T>
__device__ inline void store_vec4(char* first, const View<4>& out, const Floats& values) {
  if (out.dtype == DType::kFloat8) {
    if (out.stride[3] == 1 && reinterpret_cast<uintptr_t>(first) % kLaneChannels == 0) {
      *reinterpret_cast<__nv_fp8x4_e4m3*>(first) =
          __nv_fp8x4_e4m3(float4{values[0], values[1], values[2], values[3]});
      return;
    }
  } else if (Vec4<T>::is_dense(first, 0, out.stride[3])) {
    return ptx::store_words(first, Vec4<T>::rounded(values).words);
  }
  store_outputs(first, out.stride[3], out.dtype, values);
}

// A head has up to `Rows` times 128 channels.
template <typename Input, typename T, int Rows>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    norm_kernel(const __grid_constant__ Params p, const __grid_constant__ View<4> input,
                const __grid_constant__ Norm norm) {
  ptx::wait_for_previous_kernel();
  const unsigned heads = p.key_heads * p.group, blocks = ceil_div(heads, kWarps);
  const auto [sequence, offset] = find_token_tile<kTileTokens>(p.routing, blockIdx.x / blocks);
  const int head = blockIdx.x % blocks * kWarps + warp_index(), left = sequence.length - offset;
  if (left <= 0 || head >= heads) return;
  const auto column_of = [](int row) -> int {
    return row * kRowChannels + threadIdx.x % kWarpSize * kLaneChannels;
  };
  const auto first_of = [&](const View<4>& tensor, int row) {
    return tensor.at(sequence.first_token + offset, head / p.group, head % p.group, column_of(row));
  };

  // A padding sequence loads nothing, so its outputs are zeros.
  Vec4<Input> outputs[Rows][kTileTokens];
  Vec4<T> gates[Rows][kTileTokens];
  Scalar weights[Rows][kLaneChannels];
#pragma unroll
  for (int row = 0; row < Rows; ++row) {
    if (column_of(row) >= p.value_dim || sequence.start_slot == kNoSlot) continue;
    load_rows(outputs[row], first_of(input, row), input.stride[0], input.stride[3], 0, left);
    load_rows(gates[row], first_of(norm.z, row), norm.z.stride[0], norm.z.stride[3], 0, left);
#pragma unroll
    for (int c = 0; c < kLaneChannels; ++c)
      weights[row][c].fetch(norm.weight.at(column_of(row) + c), norm.weight.dtype);
  }
  const float out_scale = norm.out_scale ? *norm.out_scale : 1.f;

  const auto sum_squares = [&](float unit) {
    float squares[kTileTokens] = {};
#pragma unroll
    for (int i = 0; i < Rows * kTileTokens; ++i) {
      Floats values;
      outputs[i / kTileTokens][i % kTileTokens].widen(values);
#pragma unroll
      for (float value : values) squares[i % kTileTokens] += (unit * value) * (unit * value);
    }
    return warp_reduce_scatter(squares);
  };
  const float own_factor = norm_factor(norm, p.value_dim, sum_squares) / out_scale;

#pragma unroll
  for (int t = kTileTokens - 1; t >= 0; --t) {
    const float factor = __shfl_sync(kAllLanes, own_factor, t * (kWarpSize / kTileTokens));
#pragma unroll
    for (int row = 0; row < Rows; ++row) {
      if (t >= left || column_of(row) >= p.value_dim) continue;
      Floats values, z;
      outputs[row][t].widen(values), gates[row][t].widen(z);
#pragma unroll
      for (int c = 0; c < kLaneChannels; ++c)
        values[c] *=
            factor * weights[row][c].value(norm.weight.dtype) * gate_of<fast_sigmoid>(norm, z[c]);
      store_vec4<T>(first_of(p.out, row) + t * p.out.stride[0], p.out, values);
    }
  }
}

}  // namespace

cudaError_t run_prompt_norm(const Params& p, const View<4>& input, const Norm& norm,
                            const Device& device, cudaStream_t stream) {
  static_assert(kMaxHeadDim <= 2 * kRowChannels);
  const int64_t ctas =
      count_token_tiles<kTileTokens>(p.routing) * ceil_div(p.key_heads * p.group, kWarps);
  if (ctas > INT_MAX) return cudaErrorInvalidConfiguration;
  const Launch shape{.grid = dim3(ctas),
                     .threads = kWarps * kWarpSize,
                     .dependent = arch_for(device.compute).dependent_launch};
  const auto run = [&]<typename Input, typename T>() {
    const auto kernel =
        p.value_dim > kRowChannels ? norm_kernel<Input, T, 2> : norm_kernel<Input, T, 1>;
    return launch(kernel, shape, stream, p, input, norm);
  };
  if (input.dtype == DType::kBFloat16)
    return run.template operator()<__nv_bfloat16, __nv_bfloat16>();
  return with_float_type(p.q.dtype,
                         [&]<typename T>() { return run.template operator()<float, T>(); });
}

}  // namespace ebbtide::delta
