// The gated RMS norm as a launch of its own, after a prompt's recurrence.
//
// Grid: a few value heads, for each run of a sequence's tokens in turn. A warp takes one head.
#include "common/launch.cuh"
#include "common/vec4.cuh"
#include "delta/gates.cuh"
#include "delta/geometry.h"
#include "delta/kernels.h"
#include "delta/sequence.cuh"

namespace ebbtide::delta {
namespace {

constexpr int kWarps = 4;
constexpr int kRunTokens = 8;

template <typename T>
__device__ inline void store_quad(char* first, const View<4>& out, const Floats& values) {
  if (out.dtype == DType::kFloat8) {
    if (out.stride[3] == 1 && reinterpret_cast<uintptr_t>(first) % kQuadChannels == 0) {
      *reinterpret_cast<__nv_fp8x4_e4m3*>(first) =
          __nv_fp8x4_e4m3(float4{values[0], values[1], values[2], values[3]});
      return;
    }
  } else if (Quad<T>::is_dense(first, 0, out.stride[3])) {
    return ptx::store_words(first, Quad<T>::rounded(values).words);
  }
  store_outputs(first, out.stride[3], out.dtype, values);
}

// A head has up to `Rows` times 128 channels.
template <typename Input, typename T, int Rows>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    norm_kernel(const __grid_constant__ Params p, const __grid_constant__ View<4> input,
                const __grid_constant__ Norm norm) {
  ptx::follow_previous_kernel();
  const unsigned heads = p.key_heads * p.group, blocks = ceil_div(heads, kWarps);
  const auto [sequence, offset] = find_run<kRunTokens>(p.routing, blockIdx.x / blocks);
  const int head = blockIdx.x % blocks * kWarps + warp_index(), left = sequence.length - offset;
  if (left <= 0 || head >= heads) return;
  const auto column_of = [](int row) -> int {
    return row * kRowChannels + threadIdx.x % kWarpSize * kQuadChannels;
  };
  const auto first_of = [&](const View<4>& tensor, int row) {
    return tensor.at(sequence.first_token + offset, head / p.group, head % p.group, column_of(row));
  };

  // Padding loads nothing, and so puts out zeros.
  Quad<Input> outputs[Rows][kRunTokens];
  Quad<T> gates[Rows][kRunTokens];
  Scalar weights[Rows][kQuadChannels];
#pragma unroll
  for (int row = 0; row < Rows; ++row) {
    if (column_of(row) >= p.value_dim || sequence.start_slot == kNoSlot) continue;
    load_rows(outputs[row], first_of(input, row), input.stride[0], input.stride[3], 0, left);
    load_rows(gates[row], first_of(norm.z, row), norm.z.stride[0], norm.z.stride[3], 0, left);
#pragma unroll
    for (int c = 0; c < kQuadChannels; ++c)
      weights[row][c].fetch(norm.weight.at(column_of(row) + c), norm.weight.dtype);
  }
  const float out_scale = norm.out_scale ? *norm.out_scale : 1.f;

  const auto sum_squares = [&](float unit) {
    float squares[kRunTokens] = {};
#pragma unroll
    for (int i = 0; i < Rows * kRunTokens; ++i) {
      Floats values;
      outputs[i / kRunTokens][i % kRunTokens].widen(values);
#pragma unroll
      for (float value : values) squares[i % kRunTokens] += (unit * value) * (unit * value);
    }
    return scattered_sums(squares);
  };
  const float own_factor = norm_factor(norm, p.value_dim, sum_squares) / out_scale;

#pragma unroll
  for (int t = kRunTokens - 1; t >= 0; --t) {
    const float factor = __shfl_sync(kAllLanes, own_factor, t * (kWarpSize / kRunTokens));
#pragma unroll
    for (int row = 0; row < Rows; ++row) {
      if (t >= left || column_of(row) >= p.value_dim) continue;
      Floats values, z;
      outputs[row][t].widen(values), gates[row][t].widen(z);
#pragma unroll
      for (int c = 0; c < kQuadChannels; ++c)
        values[c] *=
            factor * weights[row][c].value(norm.weight.dtype) * gate_of<fast_sigmoid>(norm, z[c]);
      store_quad<T>(first_of(p.out, row) + t * p.out.stride[0], p.out, values);
    }
  }
}

}  // namespace

cudaError_t run_prompt_norm(const Params& p, const View<4>& input, const Norm& norm,
                            const Device& device, cudaStream_t stream) {
  static_assert(kMaxHeadDim <= kRowChannels && kOlmoValueDim <= 2 * kRowChannels);
  const int64_t ctas = count_runs<kRunTokens>(p.routing) * ceil_div(p.key_heads * p.group, kWarps);
  if (ctas > INT_MAX) return cudaErrorInvalidConfiguration;
  const Launch shape{.grid = dim3(ctas),
                     .threads = kWarps * kWarpSize,
                     .early = arch_for(device.compute).early_launch};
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
