// Propagates the state across a sequence's segment boundaries, in fp32. segments.h has the method.
//
// Grid: (bands of a state's rows, heads, sequences). In the product S M, a warp sums over a run of
// channels, and a lane takes four columns. Between products, a warp holds one row.
#include "common/launch.cuh"
#include "delta/prefill/chunk/segments.h"
#include "delta/sequence.cuh"

namespace ebbtide::delta::chunk {
namespace {

constexpr int kRows = 8, kRun = kHeadDim / kRows;

__device__ inline float4& four_of(float (&row)[kHeadDim], int index) {
  return reinterpret_cast<float4*>(row)[index];
}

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

// The largest magnitude in a warp's row. NaN counts as the largest.
__device__ inline float largest(float4 x) {
  const auto bits = [](float value) { return __float_as_uint(fabsf(value)); };
  const unsigned own = max(max(bits(x.x), bits(x.y)), max(bits(x.z), bits(x.w)));
  return __uint_as_float(__reduce_max_sync(kAllLanes, own));
}

// Whether the transition's error is negligible in a row. It is if the row has shrunk little, or if
// little of the new row comes from the old state.
__device__ inline bool is_exact(float4 before, float4 carried, float4 after) {
  const float size = largest(after);
  return (largest(before) <= 0x1p12f * size) | (largest(carried) <= 0x1p-10f * size);
}

__global__ void __launch_bounds__(kRows* kWarpSize, 1)
    link_kernel(const __grid_constant__ Params p, const __grid_constant__ Prefill prefill,
                const __grid_constant__ Segments segments) {
  if constexpr (kHasWarpgroupMma) {
    __shared__ float4 rows[kRows][kWarpSize], parts[kRows][kRows][kWarpSize];
    ptx::wait_for_previous_kernel();
    const Sequence sequence = load_sequence(p.routing, blockIdx.z);
    const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
    const int head = blockIdx.y, row = blockIdx.x * kRows + warp;
    const ChunkRange<chunk_tokens(false)> whole{{0, sequence.length}, 0};
    const int length = whole.segment(0, segments.count).sequence.count;
    const auto has_segment = [&](int segment) { return segment * length < sequence.length; };
    SegmentBoundary* const boundaries = segments.of(sequence.index, head);
    if (sequence.start_slot == kNoSlot) {
      if (lane == 0) boundaries[0].inexact_rows[row] = false;
      return;
    }

    float4 transition[kRun];
#pragma unroll
    for (int i = 0; i < kRun && has_segment(1); ++i) {
      transition[i] = four_of(boundaries[1].transition[warp * kRun + i], lane);
    }
    float4 state{};
    if (has_initial_state(prefill, sequence)) {
      state = load_four(p.state, sequence.start_slot, head, row * kHeadDim + 4 * lane);
    }

    // The first segment gets a copy of the initial state, since the last segment may overwrite the
    // pool before the first has read it.
    bool exact = true;
    for (int segment = 0;; ++segment) {
      four_of(boundaries[segment].state[row], lane) = state;
      if (!has_segment(segment + 1)) break;
      rows[warp][lane] = state;
      __syncthreads();
      state = four_of(boundaries[segment + 1].state[row], lane);
      // Each part of the next boundary's transition is loaded as soon as its registers are free.
      SegmentBoundary& next = boundaries[has_segment(segment + 2) ? segment + 2 : segment + 1];
      float4 sums[kRows] = {};
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
          add_scaled(sums[r], (&rows[r][(warp * kRun + i) / 4].x)[i % 4], transition[i]);
        }
        transition[i] = four_of(next.transition[warp * kRun + i], lane);
      }
#pragma unroll
      for (int r = 0; r < kRows; ++r) parts[r][warp][lane] = sums[r];
      __syncthreads();
      float4 carried{};
#pragma unroll
      for (int part = 0; part < kRows; ++part) add_scaled(carried, 1.f, parts[warp][part][lane]);
      add_scaled(state, 1.f, carried);
      exact &= is_exact(rows[warp][lane], carried, state);
    }
    if (lane == 0) boundaries[0].inexact_rows[row] = !exact;
  }
}

}  // namespace

cudaError_t run_link(const Params& p, const Prefill& prefill, const Segments& segments,
                     cudaStream_t stream) {
  const Launch shape{.grid = dim3(kHeadDim / kRows, segments.heads, p.routing.sequences),
                     .threads = kRows * kWarpSize,
                     .dependent = true};
  return launch(link_kernel, shape, stream, p, prefill, segments);
}

}  // namespace ebbtide::delta::chunk
