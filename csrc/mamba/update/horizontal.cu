// selective_state_update with a CTA to each head. A producer warp copies the state in chunks,
// through two buffers, to four compute warps.
//
// Grid: (1, heads, sequences).
#include "mamba/kernels.h"
#include "mamba/update/dispatch.cuh"
#include "mamba/update/recurrence.cuh"

namespace ebbtide::mamba {

constexpr int kComputeThreads = kComputeWarps * kWarpSize, kStages = 2;

template <typename Rows, int ChunkRows, bool Specialised>
__global__ void __launch_bounds__(kComputeThreads + kWarpSize, Specialised ? 4 : 3)
    horizontal_kernel(Update p) {
  if constexpr (Specialised) specialise(p), p.sizes.dstate = kUsualStateSize;
  static_assert(ChunkRows == kComputeWarps * Rows::kShape.rows());
  if constexpr (arch_for(kCompiledCompute).bulk_copies) {
    __shared__ typename SharedVectors<Rows>::Staged staged;
    __shared__ RowBuffer<Rows, ChunkRows> buffers[kStages];
    __shared__ ptx::Mbarrier emptied[kStages];
    const int head = blockIdx.y, chunks = ceil_div(p.sizes.dim, ChunkRows);
    Route route(p, blockIdx.z);
    if (threadIdx.x < kStages) {
      buffers[threadIdx.x].full.init();
      emptied[threadIdx.x].init(kComputeThreads);
    }
    __syncthreads();
    if (!has_work(p, route, head)) return;
    route.find_slots(p);
    const StateRef source = StateRef::in(p.pool, route.source, 0, head);

    // Chunk i is phase i / kStages of its buffer's two barriers.
    if (threadIdx.x >= kComputeThreads) {
      if (threadIdx.x > kComputeThreads) return;
#pragma unroll 1
      for (int i = 0; i < chunks; ++i) {
        if (i >= kStages) {
          emptied[i % kStages].wait(i / kStages - 1);
          ptx::Mbarrier::fence_after_reads();
        }
        buffers[i % kStages].fill(p.sizes, source, i * ChunkRows);
      }
      return;
    }

#pragma unroll 1
    for (int i = 0; i < chunks; ++i) {
      Rows rows(p, i * ChunkRows + threadIdx.x / kWarpSize * Rows::kShape.rows());
      SharedVectors<Rows> vectors(p, route, head, staged, kComputeThreads);
      Recurrence recurrence(p, route, head, rows, vectors);
      // A sequence of one pass stages B and C once, and all chunks reuse them.
      const bool stages = i == 0 || route.length > kPassTokens;
      recurrence.fetch();
      if (stages) vectors.fetch(), vectors.stage(i > 0);
      recurrence.prepare();
      auto& buffer = buffers[i % kStages];
      buffer.full.wait(i / kStages);
      rows.fetch_copy(source, buffer.bytes, i * ChunkRows);
      rows.unpack();
      // Every lane arrives, since racecheck credits only the thread that does.
      emptied[i % kStages].arrive();
      recurrence.run();
    }
  }
}

cudaError_t run_horizontal(const Update& p, cudaStream_t stream) {
  return with_variant<Algorithm::kHorizontal>(p, [&]<typename Rows, bool Specialised>() {
    return launch(horizontal_kernel<Rows, kComputeWarps * Rows::kShape.rows(), Specialised>,
                  {grid_of(p, 1), kComputeThreads + kWarpSize}, stream, p);
  });
}

}  // namespace ebbtide::mamba
