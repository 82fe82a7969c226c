#include "delta/dispatch.cuh"
#include "delta/recurrent.cuh"

namespace ebbtide::delta {

cudaError_t run_recurrent(const Params& p, const Scratch& scratch, const Device& device,
                          cudaStream_t stream) {
  const Problem problem = problem_of(p);
  const Build build = build_for(problem, is_common_case(p), device);
  const RecurrentPlan plan =
      recurrent_plan(problem, tile_shape(p.key_dim, problem.state_bytes, build), device);
  return with_kernel(p, build, [&]<typename Tile, bool Pinned>() {
    return launch_recurrent<Tile, Pinned>(p, scratch, plan, stream);
  });
}

}  // namespace ebbtide::delta
