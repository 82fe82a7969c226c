// selective_state_update with a warp's lanes across dstate. Each warp's rows come by one bulk copy.
//
// Grid: (parts of a head, heads, sequences).
#include "mamba/kernels.h"
#include "mamba/update/dispatch.cuh"
#include "mamba/update/recurrence.cuh"

namespace ebbtide::mamba {

template <typename Rows, bool Specialised>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize, 2) vertical_kernel(Update p) {
  if constexpr (Specialised) specialise(p), p.sizes.dstate = kUsualStateSize;
  if constexpr (arch_for(kCompiledCompute).bulk_copies) {
    constexpr int kRows = Rows::kShape.rows();
    __shared__ typename SharedVectors<Rows>::Staged staged;
    __shared__ RowBuffer<Rows, kRows> buffers[kMaxWarps];
    const int head = blockIdx.y;
    Route route(p, blockIdx.z);
    if (!has_work(p, route, head)) return;

    auto& buffer = buffers[threadIdx.x / kWarpSize];
    const int first_row = (blockIdx.x * blockDim.x + threadIdx.x) / kWarpSize * kRows;
    Rows rows(p, first_row);
    SharedVectors<Rows> vectors(p, route, head, staged, blockDim.x);
    Recurrence recurrence(p, route, head, rows, vectors);
    vectors.fetch(), recurrence.fetch();
    route.find_slots(p);
    const StateRef source = StateRef::in(p.pool, route.source, 0, head);
    if (threadIdx.x % kWarpSize == 0) {
      buffer.full.init();
      buffer.fill(p.sizes, source, first_row);
    }
    recurrence.prepare();
    vectors.stage();  // its CTA barrier also publishes init() to the warp's other lanes
    buffer.full.wait(0);
    rows.fetch_copy(source, buffer.bytes, first_row);
    rows.unpack();
    recurrence.run();
  }
}

cudaError_t run_vertical(const Update& p, cudaStream_t stream) {
  return with_variant<Algorithm::kVertical>(p, [&]<typename Rows, bool Specialised>() {
    const UpdatePlan plan = update_plan(problem_of(p), Rows::kShape);
    return launch(vertical_kernel<Rows, Specialised>,
                  {grid_of(p, plan.parts), plan.warps * kWarpSize}, stream, p);
  });
}

}  // namespace ebbtide::mamba
