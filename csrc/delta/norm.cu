// The gated RMS norm as a launch of its own, for prompts that run token by token.
//
// Grid: (shares of a sequence's tokens, value heads, sequences). A warp takes a token at a time.
#include "common/launch.cuh"
#include "delta/kernels.h"
#include "delta/sequence.cuh"

namespace ebbtide::delta {
namespace {

constexpr int kWarps = 8;

template <typename T>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    norm_kernel(const Params p, const View<4> input, const Norm norm) {
  const Sequence sequence = load_sequence(p.routing, blockIdx.z);
  const int key_head = blockIdx.y / p.group, member = blockIdx.y % p.group;
  if (sequence.start_slot == kNoSlot) {
    if (blockIdx.x == 0) fill_skipped(p, sequence, key_head, member, 0, p.value_dim);
    return;
  }
  const int lane = threadIdx.x % kWarpSize;
  const float divisor = norm.out_scale ? *norm.out_scale : 1.f;
  for (int t = blockIdx.x * kWarps + warp_index(); t < sequence.length; t += gridDim.x * kWarps) {
    const auto at = [&](const View<4>& tensor, int column) {
      return tensor.at(sequence.first_token + t, key_head, member, column);
    };
    const auto read = [&](const View<4>& tensor, int column) {
      return static_cast<float>(*reinterpret_cast<const T*>(at(tensor, column)));
    };
    float squares = 0.f;
    for (int column = lane; column < p.value_dim; column += kWarpSize) {
      squares += read(input, column) * read(input, column);
    }
    const float factor = rsqrtf(segment_sum(squares) / p.value_dim + norm.eps) / divisor;
    for (int column = lane; column < p.value_dim; column += kWarpSize) {
      Scalar weight;
      weight.fetch(norm.weight.at(column), norm.weight.dtype);
      const float z = read(norm.z, column), gate = norm.sigmoid_gate ? sigmoid(z) : silu(z);
      store_outputs(at(p.out, column), 0, p.out.dtype,
                    {read(input, column) * factor * weight.value(norm.weight.dtype) * gate});
    }
  }
}

}  // namespace

cudaError_t run_norm(const Params& p, const View<4>& input, const Norm& norm, cudaStream_t stream) {
  const int shares = ceil_div(ceil_div(p.routing.tokens, p.routing.sequences), kWarps);
  const Launch shape{.grid = dim3(shares, p.key_heads * p.group, p.routing.sequences),
                     .threads = kWarps * kWarpSize};
  return with_float_type(input.dtype, [&]<typename T>() {
    return launch(norm_kernel<T>, shape, stream, p, input, norm);
  });
}

}  // namespace ebbtide::delta
