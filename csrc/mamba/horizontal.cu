// selective_state_update with a CTA to each head. A producer warp copies the state in chunks,
// through two buffers, to four compute warps.
//
// Grid: (1, heads, sequences).
#include "mamba/dispatch.cuh"
#include "mamba/kernels.h"
#include "mamba/recurrence.cuh"

namespace ebbtide::mamba {

constexpr int kComputeThreads = kComputeWarps * kWarpSize, kStages = 2;

template <typename Rows, int ChunkRows>
__global__ void __launch_bounds__(kComputeThreads + kWarpSize, 3)
    horizontal_kernel(const __grid_constant__ Update p) {
  static_assert(ChunkRows == kComputeWarps * Rows::kShape.rows());
  if constexpr (arch_for(kCompiledCompute).bulk_copies) {
    __shared__ StagedPass<Rows> staged;
    __shared__ RowBuffer<Rows, ChunkRows> buffers[kStages];
    __shared__ ptx::BulkCopies emptied[kStages];
    const int head = blockIdx.y, chunks = ceil_div(p.sizes.dim, ChunkRows);
    Route route(p, blockIdx.z);
    if (threadIdx.x < kStages) {
      buffers[threadIdx.x].full.open();
      emptied[threadIdx.x].open(kComputeThreads);
    }
    __syncthreads();
    if (!runs(p, route, head)) return;
    route.find_slots(p);
    const Place source = Place::in(p.pool, route.source, 0, head);

    // Chunk i is batch i / kStages of its buffer's two barriers.
    if (threadIdx.x >= kComputeThreads) {
      if (threadIdx.x > kComputeThreads) return;
#pragma unroll 1
      for (int i = 0; i < chunks; ++i) {
        if (i >= kStages) {
          emptied[i % kStages].wait(i / kStages - 1);
          ptx::BulkCopies::follow_reads();
        }
        buffers[i % kStages].fill(p.sizes, source, i * ChunkRows);
      }
      return;
    }

#pragma unroll 1
    for (int i = 0; i < chunks; ++i) {
      Rows rows(p, i * ChunkRows + threadIdx.x / kWarpSize * Rows::kShape.rows());
      Recurrence recurrence(p, route, head, rows, staged, kComputeThreads);
      recurrence.fetch(0, i == 0 || route.length > kPassTokens);
      recurrence.stage(i > 0);
      auto& buffer = buffers[i % kStages];
      buffer.full.wait(i / kStages);
      rows.fetch_copy(source, buffer.bytes, i * ChunkRows);
      rows.unpack();
      emptied[i % kStages].arrive();  // every lane: racecheck credits only the thread that arrives
      recurrence.run();
    }
  }
}

cudaError_t run_horizontal(const Update& p, cudaStream_t stream) {
  return with_state_layout(p, [&]<int Bytes, int Width>() {
    constexpr TileShape kShape = tile_shape(Algorithm::kHorizontal, Width, Bytes, Build::kGeneral);
    return launch(horizontal_kernel<Rows<Bytes, kShape>, kComputeWarps * kShape.rows()>,
                  {grid_of(p, 1), kComputeThreads + kWarpSize}, stream, p);
  });
}

}  // namespace ebbtide::mamba
