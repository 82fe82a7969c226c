// selective_state_update with plain loads. Grid: (parts of a head, heads, sequences).
//
// The inputs are asked for ahead of the state, or they would queue behind it.
#include "mamba/kernels.h"
#include "mamba/update/direct.cuh"
#include "mamba/update/dispatch.cuh"
#include "mamba/update/recurrence.cuh"

namespace ebbtide::mamba {

template <typename Rows, bool Pinned>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize, 2) staged_kernel(Update p) {
  if constexpr (Pinned) pin_common_case(p), p.sizes.dstate = kUsualStateSize;
  __shared__ typename SharedVectors<Rows>::Staged staged;
  const int head = blockIdx.y;
  Route route(p, blockIdx.z);
  if (!runs(p, route, head)) return;

  Rows rows(p, (blockIdx.x * blockDim.x + threadIdx.x) / kWarpSize * Rows::kShape.rows());
  SharedVectors<Rows> vectors(p, route, head, staged, blockDim.x);
  Recurrence recurrence(p, route, head, rows, vectors);
  vectors.fetch(), recurrence.fetch();
  route.find_slots(p);
  rows.fetch(Place::in(p.pool, route.source, 0, head));
  recurrence.prepare();
  vectors.stage();
  rows.unpack();
  recurrence.run();
}

cudaError_t run_simple(const Update& p, cudaStream_t stream) {
  const auto staged = [&] {
    return with_build<Algorithm::kSimple>(p, [&]<typename Rows, bool Pinned>() {
      const UpdatePlan plan = update_plan(problem_of(p), Rows::kShape);
      return launch(staged_kernel<Rows, Pinned>, {grid_of(p, plan.parts), plan.warps * kWarpSize},
                    stream, p);
    });
  };
  const auto direct = [&]<int DState>() { return launch_direct<DState>(p, stream); };
  return is_direct(p) ? with_pinned_dstate(p.sizes.dstate, direct, staged) : staged();
}

}  // namespace ebbtide::mamba
