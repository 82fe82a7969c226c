// selective_state_update with a warp's lanes across dstate. Each warp's rows come by one bulk copy.
//
// Grid: (parts of a head, heads, sequences).
#include "mamba/dispatch.cuh"
#include "mamba/kernels.h"
#include "mamba/recurrence.cuh"

namespace ebbtide::mamba {

template <typename Rows>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize, 2)
    vertical_kernel(const __grid_constant__ Update p) {
  if constexpr (arch_for(kCompiledCompute).bulk_copies) {
    constexpr int kRows = Rows::kShape.rows();
    __shared__ StagedPass<Rows> staged;
    __shared__ RowBuffer<Rows, kRows> buffers[kMaxWarps];
    const int head = blockIdx.y;
    Route route(p, blockIdx.z);
    if (!runs(p, route, head)) return;

    auto& buffer = buffers[threadIdx.x / kWarpSize];
    const int first_row = (blockIdx.x * blockDim.x + threadIdx.x) / kWarpSize * kRows;
    Rows rows(p, first_row);
    Recurrence recurrence(p, route, head, rows, staged, blockDim.x);
    recurrence.fetch();
    route.find_slots(p);
    const Place source = Place::in(p.pool, route.source, 0, head);
    if (threadIdx.x % kWarpSize == 0) {
      buffer.full.open();
      buffer.fill(p.sizes, source, first_row);
    }
    recurrence.stage();  // its barrier follows open()
    buffer.full.wait(0);
    rows.fetch_copy(source, buffer.bytes, first_row);
    rows.unpack();
    recurrence.run();
  }
}

cudaError_t run_vertical(const Update& p, cudaStream_t stream) {
  return with_state_layout(p, [&]<int Bytes, int Width>() {
    constexpr TileShape kShape = tile_shape(Algorithm::kVertical, Width, Bytes, Build::kGeneral);
    const UpdatePlan plan = update_plan(problem_of(p), kShape);
    return launch(vertical_kernel<Rows<Bytes, kShape>>,
                  {grid_of(p, plan.parts), plan.warps * kWarpSize}, stream, p);
  });
}

}  // namespace ebbtide::mamba
