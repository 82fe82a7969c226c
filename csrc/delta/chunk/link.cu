// Carries the state through a sequence's joints, in fp32.
//
// Grid: (bands of a state's rows, heads, sequences). In a product, a warp sums over a run of
// channels, and a lane takes four columns. Between products, a warp holds one row.
#include "common/launch.cuh"
#include "delta/chunk/pieces.h"
#include "delta/sequence.cuh"

namespace ebbtide::delta::chunk {
namespace {

constexpr int kRows = 8, kRun = kHeadDim / kRows;

struct Operands {
  float4 transition[kRun];
  float4 local;

  __device__ void load(const Joint& joint, int row, int warp, int lane) {
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      transition[i] = reinterpret_cast<const float4*>(joint.transition[warp * kRun + i])[lane];
    }
    local = reinterpret_cast<const float4*>(joint.state[row])[lane];
  }
};

__device__ inline void add_scaled(float4& sum, float factor, float4 x) {
  sum = {sum.x + factor * x.x, sum.y + factor * x.y, sum.z + factor * x.z, sum.w + factor * x.w};
}

__device__ inline float4 load_four(const View<2>& pool, int slot, int head, int first) {
  const int bytes = pool.dtype == DType::kFloat32 ? 4 : 2;
  Scalar x[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) x[i].fetch(pool.at(slot, head) + (first + i) * bytes, pool.dtype);
  return {x[0].value(pool.dtype), x[1].value(pool.dtype), x[2].value(pool.dtype),
          x[3].value(pool.dtype)};
}

__global__ void __launch_bounds__(kRows* kWarpSize, 1)
    link_kernel(const __grid_constant__ Params p, const __grid_constant__ Prefill prefill,
                const __grid_constant__ Pieces pieces) {
  if constexpr (kHasWarpgroupMma) {
    __shared__ float4 rows[kRows][kWarpSize], parts[kRows][kRows][kWarpSize];
    ptx::follow_previous_kernel();
    const Sequence sequence = load_sequence(p.routing, blockIdx.z);
    if (sequence.start_slot == kNoSlot) return;

    const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
    const int head = blockIdx.y, row = blockIdx.x * kRows + warp;
    const Walk<chunk_tokens(false)> whole{{0, sequence.length}, 0};
    const auto has_piece = [&](int piece) {
      return whole.piece(piece, pieces.count).sequence.count > 0;
    };
    Joint* const joints = pieces.of(sequence.index, head);
    Operands next;
    if (has_piece(1)) next.load(joints[1], row, warp, lane);
    float4 state{};
    if (has_initial_state(prefill, sequence)) {
      state = load_four(p.state, sequence.start_slot, head, row * kHeadDim + 4 * lane);
    }

    // The first piece gets a copy, since the last one may write the pool before it has read it.
    for (int piece = 0;; ++piece) {
      reinterpret_cast<float4*>(joints[piece].state[row])[lane] = state;
      if (!has_piece(piece + 1)) return;
      const Operands operands = next;
      if (has_piece(piece + 2)) next.load(joints[piece + 2], row, warp, lane);
      rows[warp][lane] = state;
      __syncthreads();
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const float* run = &rows[r][warp * kRun / 4].x;
        float4 sum{};
#pragma unroll
        for (int i = 0; i < kRun; ++i) add_scaled(sum, run[i], operands.transition[i]);
        parts[r][warp][lane] = sum;
      }
      __syncthreads();
      state = operands.local;
#pragma unroll
      for (int part = 0; part < kRows; ++part) add_scaled(state, 1.f, parts[warp][part][lane]);
    }
  }
}

}  // namespace

cudaError_t link(const Params& p, const Prefill& prefill, const Pieces& pieces,
                 cudaStream_t stream) {
  const Launch shape{.grid = dim3(kHeadDim / kRows, pieces.heads, p.routing.sequences),
                     .threads = kRows * kWarpSize,
                     .early = true};
  return launch(link_kernel, shape, stream, p, prefill, pieces);
}

}  // namespace ebbtide::delta::chunk
