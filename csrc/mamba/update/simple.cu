// selective_state_update with plain loads. Grid: (parts of a head, heads, sequences).
//
// The inputs are loaded before the state, or they would queue behind it.
#include "mamba/kernels.h"
#include "mamba/update/direct.cuh"
#include "mamba/update/dispatch.cuh"
#include "mamba/update/recurrence.cuh"

namespace ebbtide::mamba {

template <typename Rows, bool Specialised>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize, 2) staged_kernel(Update p) {
  if constexpr (Specialised) specialise(p), p.sizes.dstate = kUsualStateSize;
  __shared__ typename SharedVectors<Rows>::Staged staged;
  const int head = blockIdx.y;
  Route route(p, blockIdx.z);
  if (!has_work(p, route, head)) return;

  Rows rows(p, (blockIdx.x * blockDim.x + threadIdx.x) / kWarpSize * Rows::kShape.rows());
  SharedVectors<Rows> vectors(p, route, head, staged, blockDim.x);
  Recurrence recurrence(p, route, head, rows, vectors);
  vectors.fetch(), recurrence.fetch();
  route.find_slots(p);
  rows.fetch(StateRef::in(p.pool, route.source, 0, head));
  recurrence.prepare();
  vectors.stage();
  rows.unpack();
  recurrence.run();
}

cudaError_t run_simple(const Update& p, cudaStream_t stream) {
  const auto staged = [&] {
    return with_variant<Algorithm::kSimple>(p, [&]<typename Rows, bool Specialised>() {
      const UpdatePlan plan = update_plan(problem_of(p), Rows::kShape);
      return launch(staged_kernel<Rows, Specialised>,
                    {grid_of(p, plan.parts), plan.warps * kWarpSize}, stream, p);
    });
  };
  const auto direct = [&]<int DState>() { return launch_direct<DState>(p, stream); };
  return is_direct(p) ? with_specialised_dstate(p.sizes.dstate, direct, staged) : staged();
}

}  // namespace ebbtide::mamba
