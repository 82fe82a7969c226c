// The deferred Mamba-2 step for a dstate of 128.
//
// Grid: (parts of a group, groups, sequences).
#include <iterator>

#include "mamba/deferred/rows.cuh"
#include "mamba/kernels.h"
#include "mamba/specialisation.h"

namespace ebbtide::mamba {

template <typename Cta>
__global__ void __launch_bounds__(Cta::kThreads, Cta::kCtasPerSm)
    deferred_kernel(Step p, Conv conv, const log::Log log, const int heads_each) {
  constexpr RowShape kShape = Cta::kShape;
  if constexpr (arch_for(kCompiledCompute).bulk_copies) {
    if constexpr (kShape.specialised) specialise(p, conv);
    p.sizes.dstate = log::kBlockChannels;
    __builtin_assume(threadIdx.x < Cta::kThreads);
    const int warp = warp_index(), row = log::row_of(log.rows, blockIdx.z);
    __builtin_assume(warp >= 0 && warp < kShape.warps);
    Sequence sequence = load_sequence(p.routing, blockIdx.z);
    log::prefetch_cursors(log.rows, Cta::kThreads);
    const int first_member = blockIdx.x * heads_each;
    const int heads = min(heads_each, p.sizes.group_heads - first_member);
    const auto cta = [&] {
      return Cta{{p, conv, log, sequence, row, warp, first_member, heads},
                 dynamic_shared<typename Cta::Shared>()};
    };

    // All CTAs of a group take these exits together.
    if (sequence.length == 0) return;
    if (sequence.length > p.routing.max_length) return cta().fill_outputs(not_a_number());
    if (sequence.first_slot == kNoSlot || row == log::kNoRow) return cta().fill_outputs(0.f);
    __builtin_assume(sequence.length > 0 && sequence.length <= kShape.tokens);
    if constexpr (kShape.tokens == 1) sequence.length = 1;
    cta().run(log::read_committed(log.rows, row));
  }
}

std::optional<cudaError_t> run_in_rows(const Step& p, const Conv& conv, const log::Log& log,
                                       const Device& device, cudaStream_t stream) {
  if (p.sizes.dstate != log::kBlockChannels || !arch_for(device.compute).bulk_copies)
    return std::nullopt;
  const Problem problem{p.routing.sequences, p.sizes, p.routing.max_length > 1};
  const RowShape wanted = row_shape(p.sizes, p.routing.max_length, can_specialise(p, conv));
  const DeferredPlan plan = row_plan(problem, wanted, device);

  std::optional<cudaError_t> status;
  const auto attempt = [&]<typename State, RowShape Shape>() {
    if constexpr (is_compiled(Shape, log::kFormOf<State>)) {
      using Cta = RowCta<State, Shape>;
      if (Shape != wanted || sizeof(typename Cta::Shared) > device.shared_bytes) return;
      const Launch shape{dim3(plan.parts, p.sizes.groups, p.routing.sequences), Cta::kThreads, 1,
                         sizeof(typename Cta::Shared)};
      status = launch(deferred_kernel<Cta>, shape, stream, p, conv, log, plan.heads);
    }
  };
  log::with_checkpoint_type(p.state.dtype, log, [&]<typename State>() {
    [&]<size_t... I>(std::index_sequence<I...>) {
      (attempt.template operator()<State, kRowShapes[I]>(), ...);
    }(std::make_index_sequence<std::size(kRowShapes)>());
  });
  return status;
}

}  // namespace ebbtide::mamba
