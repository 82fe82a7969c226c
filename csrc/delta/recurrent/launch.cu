#include "delta/dispatch.cuh"
#include "delta/recurrent/kernel.cuh"
#include "delta/recurrent/single_token.cuh"

namespace ebbtide::delta {

cudaError_t run_recurrent(const Params& p, const Scratch& scratch, const Prefill& prefill,
                          const Device& device, cudaStream_t stream) {
  const Problem problem = problem_of(p);
  const bool plain = !prefill.has_initial_state && !prefill.checkpoint_offsets;
  const Variant variant = variant_for(problem, plain && can_specialise(p), device);
  const int warps =
      recurrent_warps(problem, tile_shape(p.key_dim, problem.state_bytes, variant), device);
  return with_kernel<true>(p, variant, [&]<typename Tile, bool Specialised>() {
    if constexpr (Specialised && Tile::kGateChannels == 1) {
      if (is_single_token(p)) return launch_single_token<Tile>(p, stream);
    }
    return launch_recurrent<Tile, Specialised>(p, scratch, prefill, warps, stream);
  });
}

}  // namespace ebbtide::delta
