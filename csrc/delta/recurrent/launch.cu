#include "delta/dispatch.cuh"
#include "delta/recurrent/kernel.cuh"
#include "delta/recurrent/single_token.cuh"

namespace ebbtide::delta {

cudaError_t run_recurrent(const Params& p, const Scratch& scratch, const Prefill& prefill,
                          const Device& device, cudaStream_t stream) {
  const Problem problem = problem_of(p);
  const bool plain = !prefill.has_initial_state && !prefill.checkpoint_offsets;
  const Build build = build_for(problem, plain && is_common_case(p), device);
  const int warps =
      recurrent_warps(problem, tile_shape(p.key_dim, problem.state_bytes, build), device);
  return with_kernel<true>(p, build, [&]<typename Tile, bool Pinned>() {
    if constexpr (Pinned && Tile::kGateChannels == 1) {
      if (is_single_token(p)) return launch_single_token<Tile>(p, stream);
    }
    return launch_recurrent<Tile, Pinned>(p, scratch, prefill, warps, stream);
  });
}

}  // namespace ebbtide::delta
