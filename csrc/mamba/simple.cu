// selective_state_update with plain loads. Grid: (parts of a head, heads, sequences).
#include "mamba/common_case.h"
#include "mamba/dispatch.cuh"
#include "mamba/kernels.h"
#include "mamba/recurrence.cuh"

namespace ebbtide::mamba {

template <typename Rows, bool Pinned>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize, Pinned ? 3 : 2) update_kernel(Update p) {
  if constexpr (Pinned) pin_common_case(p);
  __shared__ StagedPass<Rows> staged;
  const int head = blockIdx.y;
  Route route(p, blockIdx.z);
  if (!runs(p, route, head)) return;

  // The inputs are asked for ahead of the state, or they would queue behind it.
  Rows rows(p, (blockIdx.x * blockDim.x + threadIdx.x) / kWarpSize * Rows::kShape.rows());
  Recurrence recurrence(p, route, head, rows, staged, blockDim.x);
  recurrence.fetch();
  route.find_slots(p);
  rows.fetch(Place::in(p.pool, route.source, 0, head));
  recurrence.stage();
  rows.unpack();
  recurrence.template run<Pinned>();
}

cudaError_t run_simple(const Update& p, const Device& device, cudaStream_t stream) {
  const Problem problem = problem_of(p);
  const bool usual = is_common_case(p) && p.routing.max_length <= kPassTokens;
  const Build build = build_for(problem, usual, device);
  return with_state_layout(p, [&]<int Bytes, int Width>() {
    const auto run = [&]<Build Chosen>() {
      constexpr TileShape kShape = tile_shape(Algorithm::kSimple, Width, Bytes, Chosen);
      const UpdatePlan plan = update_plan(problem, kShape);
      return launch(update_kernel<Rows<Bytes, kShape>, Chosen != Build::kGeneral>,
                    {grid_of(p, plan.parts), plan.warps * kWarpSize}, stream, p);
    };
    if constexpr (Width == kUsualStateSize) {
      if (build == Build::kLatency) return run.template operator()<Build::kLatency>();
      if (build == Build::kThroughput) return run.template operator()<Build::kThroughput>();
    }
    return run.template operator()<Build::kGeneral>();
  });
}

}  // namespace ebbtide::mamba
