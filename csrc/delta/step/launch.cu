#include "delta/dispatch.cuh"
#include "delta/step/kernel.cuh"

namespace ebbtide::delta {
namespace {

// Wide heads have one specialised kernel, for OLMo Hybrid's layout. With one value head to a key
// head, any batch fits its single round, so a sequence's bits don't depend on its batch.
Variant preferred_variant(const Params& p, const Conv& conv, const Norm& norm,
                          const Device& device) {
  if (p.group == 1 && !p.gates.per_channel && can_specialise(p, conv, norm, kOlmoHeads)) {
    return Variant::kThroughput;
  }
  return variant_for(problem_of(p), can_specialise(p, conv, norm, HeadSizes{}), device);
}

template <typename State>
cudaError_t launch_wide_step(const Params& p, const Conv& conv, const Norm& norm, Variant variant,
                             const StepPlan& plan, cudaStream_t stream) {
  using OlmoTile = TileFor<State, kOlmoHeads.key_dim, false, Variant::kThroughput>;
  using GdnTile = TileFor<State, kMaxHeadDim, false, Variant::kGeneral>;
  using KdaTile = TileFor<State, kMaxHeadDim, true, Variant::kGeneral>;
  const auto run = variant != Variant::kGeneral ? launch_step<OlmoTile, true, kOlmoHeads>
                   : p.gates.per_channel        ? launch_step<KdaTile, false, kLargestHeads>
                                                : launch_step<GdnTile, false, kLargestHeads>;
  return run(p, conv, norm, plan, stream);
}

}  // namespace

cudaError_t run_step(const Params& p, const Conv& conv, const Norm& norm, const Device& device,
                     cudaStream_t stream) {
  const Problem problem = problem_of(p);
  Variant variant = preferred_variant(p, conv, norm, device);
  StepPlan plan = step_plan(problem, step_tile_shape(problem, variant), device);
  // A specialised kernel makes a single round, so more items than that holds need the general one.
  if (plan.heads * problem.max_length > kStagedItems) {
    variant = Variant::kGeneral;
    plan = step_plan(problem, step_tile_shape(problem, variant), device);
  }
  if (problem.sizes().wide()) {
    return with_float_type(p.state.dtype, [&]<typename State>() {
      return launch_wide_step<State>(p, conv, norm, variant, plan, stream);
    });
  }
  return with_kernel(p, variant, [&]<typename Tile, bool Specialised>() {
    return launch_step<Tile, Specialised>(p, conv, norm, plan, stream);
  });
}

}  // namespace ebbtide::delta
