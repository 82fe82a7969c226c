#include "delta/dispatch.cuh"
#include "delta/step/kernel.cuh"

namespace ebbtide::delta {

cudaError_t run_step(const Params& p, const Conv& conv, const Norm& norm, const Device& device,
                     cudaStream_t stream) {
  const Problem problem = problem_of(p);
  Build build = build_for(problem, is_common_case(p, conv, norm), device);
  StepPlan plan = step_plan(problem, tile_shape(p.key_dim, problem.state_bytes, build), device);
  // The pinned builds make a single round.
  if (plan.heads * problem.max_length > kStagedItems) {
    build = Build::kGeneral;
    plan = step_plan(problem, tile_shape(p.key_dim, problem.state_bytes, build), device);
  }
  return with_kernel(p, build, [&]<typename Tile, bool Pinned>() {
    return launch_step<Tile, Pinned>(p, conv, norm, plan, stream);
  });
}

}  // namespace ebbtide::delta
