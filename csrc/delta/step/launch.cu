#include "delta/dispatch.cuh"
#include "delta/step/kernel.cuh"

namespace ebbtide::delta {

cudaError_t run_step(const Params& p, const Conv& conv, const Norm& norm, const Device& device,
                     cudaStream_t stream) {
  const Problem problem = problem_of(p);
  Variant variant = variant_for(problem, can_specialise(p, conv, norm), device);
  StepPlan plan = step_plan(problem, tile_shape(p.key_dim, problem.state_bytes, variant), device);
  // A specialised kernel makes a single round, so more items than that holds need the general one.
  if (plan.heads * problem.max_length > kStagedItems) {
    variant = Variant::kGeneral;
    plan = step_plan(problem, tile_shape(p.key_dim, problem.state_bytes, variant), device);
  }
  return with_kernel(p, variant, [&]<typename Tile, bool Specialised>() {
    return launch_step<Tile, Specialised>(p, conv, norm, plan, stream);
  });
}

}  // namespace ebbtide::delta
