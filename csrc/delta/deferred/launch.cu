#include "delta/deferred/kernel.cuh"
#include "delta/dispatch.cuh"

namespace ebbtide::delta {

cudaError_t run_deferred(const Params& p, const Conv& conv, const Norm& norm, const log::Log& log,
                         const Device& device, cudaStream_t stream) {
  const Problem problem = problem_of(p);

  // Launches the first of the variants that fits the arguments, the plan and the GPU.
  const auto first_of = [&]<typename State, bool PerChannel, DeferredShape... Shapes>() {
    cudaError_t status = cudaErrorInvalidValue;
    const auto attempt = [&]<DeferredShape Shape>() {
      const DeferredPlan plan = deferred_plan(problem, Shape.heads, device);
      const bool fits =
          problem.max_length <= Shape.longest() && (!Shape.decodes || problem.group == 1) &&
          (!Shape.buffered() || arch_for(device.compute).bulk_copies) &&
          (!Shape.specialised ||
           (can_specialise(p, conv, norm, Shape.sizes) && plan.heads == Shape.heads)) &&
          sizeof(DeferredShared<State, PerChannel, Shape>) <= device.shared_bytes;
      if (fits)
        status = launch_deferred<State, PerChannel, Shape>(p, conv, norm, log, plan, stream);
      return fits;
    };
    (attempt.template operator()<Shapes>() || ...);
    return status;
  };

  constexpr DeferredShape kThree{3, kShortStep, true}, kTwo{2, kShortStep, true};
  constexpr DeferredShape kOne{1, kShortStep, true}, kLong{1, log::kMaxEntries, true};
  constexpr DeferredShape kDecode{1, kShortStep, true, {}, true};
  constexpr DeferredShape kEight{1, 2 * kShortStep, true};
  constexpr DeferredShape kOlmo{1, kShortStep, true, kOlmoHeads};
  constexpr DeferredShape kGeneral{1, log::kMaxEntries, false};
  constexpr DeferredShape kWide{1, log::kMaxEntries, false, kLargestHeads};
  constexpr DeferredShape kWideKda{1, log::kMaxEntries, false, {log::kBlockChannels, kMaxHeadDim}};
  return with_float_type(p.state.dtype, [&]<typename State>() {
    static_assert(sizeof(DeferredShared<State, false, kGeneral>) <= kPortableSharedBytes);
    static_assert(sizeof(DeferredShared<State, true, kGeneral>) <= kPortableSharedBytes);
    static_assert(sizeof(DeferredShared<State, false, kWide>) <= kPortableSharedBytes);
    static_assert(sizeof(DeferredShared<State, true, kWideKda>) <= kPortableSharedBytes);
    if (problem.sizes().wide()) {
      return p.gates.per_channel ? first_of.template operator()<State, true, kWideKda>()
                                 : first_of.template operator()<State, false, kOlmo, kWide>();
    }
    if constexpr (sizeof(State) == 4) {
      return p.gates.per_channel
                 ? first_of.template operator()<State, true, kDecode, kOne, kEight, kGeneral>()
                 : first_of
                       .template operator()<State, false, kThree, kTwo, kOne, kLong, kGeneral>();
    } else {  // run_in_heads() has the buffered kernels.
      return p.gates.per_channel ? first_of.template operator()<State, true, kGeneral>()
                                 : first_of.template operator()<State, false, kLong, kGeneral>();
    }
  });
}

}  // namespace ebbtide::delta
