// A layer's decode or verify step that reads the state once and appends to a log.
//
// Grid: (cluster, key heads, sequences). Each CTA takes whole value heads. These are the kernels
// in rounds and in teams, and head.cu has a third kind. A profile shows all under the same name.
#pragma once

#include "common/launch.cuh"
#include "delta/deferred/rounds.cuh"
#include "delta/deferred/teams.cuh"
#include "delta/specialisation.h"

namespace ebbtide::delta {

template <typename Cta>
__global__ void __launch_bounds__(log::kThreads, kDeferredCtasPerSm)
    deferred_kernel(Params p, Conv conv, Norm norm, const log::Log log, const DeferredPlan plan) {
  constexpr DeferredShape kShape = Cta::kShape;
  constexpr bool kPerChannel = Cta::kGateChannels > 1;
  // The host picks no buffered kernel for a target without bulk copies, so this saves compiling
  // one.
  if constexpr (kShape.buffered() && !arch_for(kCompiledCompute).bulk_copies) return;
  p.gates.per_channel = kPerChannel;
  if constexpr (kShape.specialised) specialise(p, conv, norm, kShape.sizes);
  auto& shared = dynamic_shared<typename Cta::Shared>();
  const bool clustered = arch_for(kCompiledCompute).max_cluster > 1 && plan.cluster > 1;
  if (clustered) {
    if (threadIdx.x == 0) shared.keys_barrier.init();
    ptx::cluster_arrive_relaxed();
  }

  const int warp = warp_index() & (Cta::kWarps - 1), row = log::row_of(log.rows, blockIdx.z);
  const Sequence sequence = load_sequence(p.routing, blockIdx.z);
  log::prefetch_cursors(log.rows, log::kThreads);
  const int begin_member = blockIdx.x * plan.heads, end_member = begin_member + plan.heads;
  if (kShape.buffered() && plan.early_prefetch && threadIdx.x == 0 &&
      sequence.first_slot != kNoSlot) {
    const char* head = p.state.at(sequence.first_slot, Cta::key_head() * p.group + begin_member);
    ptx::prefetch_l2_bulk(head, Cta::kHeadBytes / 2);
  }
  log::Cursor::Committed committed{};
  if (row != log::kNoRow) committed = log.rows.cursor(row).committed;
  if (clustered) ptx::cluster_wait();

  if (sequence.length == 0) return;
  if (is_skipped(p, sequence, row)) {
#pragma unroll 1
    for (int member = begin_member; member < end_member; ++member) {
      fill_skipped(p, sequence, Cta::key_head(), member, 0, p.value_dim);
    }
    return;
  }
  __builtin_assume(sequence.length > 0 && sequence.length <= kShape.tokens);

  const int logged = log::length_within(committed.length, log);
  const int first_entry =
      log::writes_back(logged, committed.cut, sequence.length, log.capacity) ? 0 : logged;
  Cta cta{{p, conv, norm, log, shared, sequence, row, logged, warp, begin_member}, plan};
  if (clustered && threadIdx.x == 0) {
    shared.keys_barrier.expect_bytes((2 * p.key_dim - cta.own_keys()) * sequence.length *
                                     sizeof(float));
  }
#pragma unroll 1
  for (;; ++cta.first_member) {
    const bool first_round = cta.first_member == begin_member;
    cta.stage(first_round ? cta.own_keys() : 0);
    typename Cta::Tile tile = cta.tile_of(0);
    if (!Cta::kWide && !kShape.buffered() && cta.has_tile()) tile.fetch();
    __syncthreads();

    const bool writes_back = first_entry < logged;
    if (clustered && first_round) cta.exchange_keys();
    if (!kPerChannel && first_round) cta.multiply_logged_keys();
#pragma unroll 1
    for (unsigned item = warp; item < cta.items(); item += Cta::kWarps) {
      cta.compute_key_dots(item, cta.stage_operands(item));
    }
    if constexpr (kPerChannel) {
      __syncthreads();
      cta.multiply_logged_keys();
    }
    if constexpr (Cta::kWide) {
      cta.run_wide_head(writes_back);
    } else {
      cta.run_heads(tile, writes_back);
    }
    __syncthreads();

    cta.write_outputs();
    cta.append(first_entry);
    if (blockIdx.x + blockIdx.y + threadIdx.x == 0) {
      log::record_step(log, row, sequence.length, writes_back);
    }
    if (kShape.specialised || cta.first_member + 1 == end_member) return;
    __syncthreads();
  }
}

template <typename State, bool PerChannel, int Tokens, int KeyDim, int ValueDim>
__global__ void __launch_bounds__(kTeams* log::kThreads, kDeferredCtasPerSm)
    deferred_kernel(Params p, Conv conv, Norm norm, const log::Log log) {
  constexpr DeferredShape kShape{
      1, Tokens == 1 ? kShortStep : Tokens, true, {KeyDim, ValueDim}, Tokens == 1};
  using Cta = CtaInTeams<State, PerChannel, kShape>;
  if constexpr (!arch_for(kCompiledCompute).bulk_copies) return;
  p.gates.per_channel = PerChannel;
  if constexpr (kShape.decodes) p.group = 1;
  specialise(p, conv, norm, kShape.sizes);
  auto& shared = dynamic_shared<typename Cta::Shared>();

  const int team = warp_index() / Cta::kWarps % kTeams, warp = warp_index() & (Cta::kWarps - 1);
  const int member = kShape.decodes ? 0 : blockIdx.x, row = log::row_of(log.rows, blockIdx.z);
  Sequence sequence = load_sequence(p.routing, blockIdx.z);
  log::prefetch_cursors(log.rows, kTeams * log::kThreads);
  if (sequence.length == 0) return;
  if (is_skipped(p, sequence, row)) {
    return fill_skipped(p, sequence, Cta::key_head(), member, 0, p.value_dim);
  }
  __builtin_assume(sequence.length > 0 && sequence.length <= Tokens);
  if constexpr (Tokens == 1) sequence.length = 1;
  Cta{{p, conv, norm, log, shared, sequence, row, 0, warp, member}, team}.run();
}

template <typename State, bool PerChannel, DeferredShape Shape>
cudaError_t launch_deferred(const Params& p, const Conv& conv, const Norm& norm,
                            const log::Log& log, const DeferredPlan& plan, cudaStream_t stream) {
  const dim3 grid(plan.cluster, p.key_heads, p.routing.sequences);
  Launch shape{grid, log::kThreads, plan.cluster, sizeof(DeferredShared<State, PerChannel, Shape>)};
  if constexpr (Shape.in_teams()) {
    shape.threads *= kTeams;
    return launch(deferred_kernel<State, PerChannel, Shape.longest(), Shape.sizes.key_dim,
                                  Shape.sizes.value_dim>,
                  shape, stream, p, conv, norm, log);
  } else {
    return launch(deferred_kernel<CtaInRounds<State, PerChannel, Shape>>, shape, stream, p, conv,
                  norm, log, plan);
  }
}

}  // namespace ebbtide::delta
