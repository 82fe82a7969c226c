// A Mamba-2 layer's decode or verify step that reads the state once and appends to a log.
//
// Grid: (parts of a group, groups, sequences). Each CTA takes whole heads, and convolves the
// group's B and C for itself. This is the kernel in turns, and rows.cu has the other.
#include "common/launch.cuh"
#include "mamba/deferred/cta.cuh"
#include "mamba/kernels.h"
#include "mamba/specialisation.h"

namespace ebbtide::mamba {

template <typename Cta>
__global__ void __launch_bounds__(log::kThreads, 2)
    deferred_kernel(Step p, Conv conv, const log::Log log, const DeferredPlan plan) {
  constexpr DeferredShape kShape = Cta::kShape;
  if constexpr (!kShape.buffered() || arch_for(kCompiledCompute).bulk_copies) {
    if constexpr (kShape.specialised) specialise(p, conv), p.sizes.dstate = kShape.dstate;
    __builtin_assume(threadIdx.x < log::kThreads);
    const int warp = warp_index() & (Cta::kWarps - 1), row = log::row_of(log.rows, blockIdx.z);
    const Sequence sequence = load_sequence(p.routing, blockIdx.z);
    log::prefetch_cursors(log.rows, log::kThreads);
    log::Cursor::Committed committed{};
    if (row != log::kNoRow) committed = log.rows.cursor(row).committed;

    const int logged = log::length_within(committed.length, log);
    const int first_member = blockIdx.x * plan.heads;
    const int heads = min(plan.heads, p.sizes.group_heads - first_member);
    const Cta cta{{p, conv, log, sequence, row, warp, first_member, heads},
                  dynamic_shared<typename Cta::Shared>(),
                  logged};

    // All CTAs of a group take these exits together.
    if (sequence.length == 0) return;
    if (sequence.length > p.routing.max_length) return cta.fill_outputs(not_a_number());
    if (sequence.first_slot == kNoSlot || row == log::kNoRow) return cta.fill_outputs(0.f);
    __builtin_assume(sequence.length > 0 && sequence.length <= kShape.tokens);

    cta.stage();
    __syncthreads();

    const unsigned others = plan.parts - 1, earlier = cta.count_earlier_arrivals(others, logged);
    const bool writes_back = log::writes_back(logged, committed.cut, sequence.length, log.capacity);
    const int first_entry = writes_back ? 0 : logged;
    cta.compute_key_dots();
    cta.append_updates(first_entry);
    if (__syncthreads_or(earlier == others)) cta.write_group(first_entry);

    cta.run_tiles(writes_back);
    if (blockIdx.x + blockIdx.y + threadIdx.x == 0) {
      log::record_step(log, row, sequence.length, writes_back);
    }
  }
}

cudaError_t run_deferred(const Step& p, const Conv& conv, const log::Log& log, const Device& device,
                         cudaStream_t stream) {
  const Problem problem{p.routing.sequences, p.sizes, p.routing.max_length > 1};
  const bool specialisable = can_specialise(p, conv) && p.routing.max_length <= kShortStep &&
                             arch_for(device.compute).bulk_copies;
  return with_float_type(p.state.dtype, [&]<typename State>() {
    const auto run = [&]<DeferredShape Shape>() {
      const DeferredPlan plan = deferred_plan(problem, Shape, sizeof(State), device);
      const dim3 grid(plan.parts, p.sizes.groups, p.routing.sequences);
      return launch(deferred_kernel<DeferredCta<State, Shape>>,
                    {grid, log::kThreads, 1, sizeof(DeferredShared<State, Shape>)}, stream, p, conv,
                    log, plan);
    };
    static_assert(sizeof(DeferredShared<State, kGeneralShape>) <= kPortableSharedBytes);
    const auto general = [&] { return run.template operator()<kGeneralShape>(); };
    const auto specialised = [&]<int DState>() {
      constexpr DeferredShape kShape = specialised_shape(DState);
      if constexpr (sizeof(State) == 4 || DState != log::kBlockChannels) {
        if (sizeof(DeferredShared<State, kShape>) <= device.shared_bytes) {
          return run.template operator()<kShape>();
        }
      }
      return general();
    };
    return specialisable ? with_specialised_dstate(p.sizes.dstate, specialised, general)
                         : general();
  });
}

}  // namespace ebbtide::mamba
