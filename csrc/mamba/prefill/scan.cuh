// The prefill's scan, with the conv of x. It keeps states in registers from chunk to chunk.
//
// Grid: for each segment, the CTAs that share its groups' blocks.
#pragma once

#include "mamba/prefill/helpers.cuh"
#include "mamba/prefill/states.cuh"
#include "mamba/prefill/warp.cuh"

namespace ebbtide::mamba::prefill {

// Takes a warp's blocks through a segment. advance(warp, turn) does the maths for one chunk.
template <typename T, int Width, int Blocks, typename Advance>
__device__ inline void scan_segment(const Work<T, Width>& work, const Segment& segment,
                                    const Share& share, Advance advance) {
  Warp<T, Width, Blocks> warp(work, share);
  const States<T, Width, Blocks> states(work, segment, share);
  const auto apply_updates = [&](int begin, int end) {
#pragma unroll 1
    for (int index = begin; index < end; ++index)
      states.each_block([&](int i) { warp.blocks[i].apply(states.update_of(index, i)); });
  };
  states.each_block([&](int i) { states.load_initial(warp.blocks[i], i); });
  apply_updates(0, segment.index);

  const int checkpoint = segment.chunks.before_checkpoint() - segment.begin;
  const bool has_checkpoint = 0 < checkpoint && checkpoint <= segment.turns();
  int turn = 0;
#pragma unroll 1
  for (int is_last = !has_checkpoint; is_last < 2; ++is_last) {
#pragma unroll 1
    for (const int end = is_last ? segment.turns() : checkpoint; turn < end; ++turn)
      advance(warp, turn);
    // The first segment stores the last state, since it alone reads the slot.
    if (is_last && segment.index > 0) return;
    if (is_last) apply_updates(1, segment.cuts + 1);
    const int slot = is_last ? segment.sequence.start_slot : segment.checkpoint.slot;
    states.each_block([&](int i) { states.store(warp.blocks[i], i, slot); });
  }
}

template <typename T, int Width, int Blocks>
__device__ inline void scan_alone(const Work<T, Width>& work, const Segment& segment,
                                  const Share& share, const Mover<T, Width, Blocks>& mover) {
  const Ring<T, Width, Blocks, Pass::kOutputs> ring(segment, mover);
  ring.start();
  const Inputs<T, Blocks> inputs(work, share);
  const bool has_blocks = share.first_block + own_warp() * Blocks < share.end_block;
  scan_segment<T, Width, Blocks>(work, segment, share, [&](auto& warp, int turn) {
    auto& stage = ring.enter(turn, true);
    const auto run = [&]<bool Convolves>() {
      warp.advance(stage, [&](Squares& x, int block) {
        inputs.template load<Convolves>(x, stage.rows, block);
      });
    };
    if (kMultipliesTogether<T> || has_blocks)
      mover.convolves() ? run.template operator()<true>() : run.template operator()<false>();
  });
  if (segment.turns() > 0) ring.store_last_rows();
}

template <typename T, int Width>
__device__ inline void scan_with_helpers(const Work<T, Width>& work, const Segment& segment,
                                         const Share& share, const Mover<T, Width, 1>& mover) {
  using Help = Helpers<T, Width>;
  const int turns = segment.turns();
  if (const auto role = Role(warp_index() / kWarps); role != Role::kScan) {
    wgmma::lower_registers_to<kHelperRegisters>();
    if (turns == 0) return;
    if (role == Role::kMove) return Help::move(segment, mover);
    return Help::convolve({work, share}, turns, mover.convolves());
  }
  wgmma::raise_registers_to<kHelpedRegisters>();
  scan_segment<T, Width, 1>(work, segment, share,
                            [&](auto& warp, int turn) { Help::advance(warp, turn, turns); });
}

template <typename T, int Width, int Blocks, bool HasHelpers>
__global__ void __launch_bounds__(HasHelpers ? kHelpedThreads : kThreads, HasHelpers ? 1 : 2)
    scan_kernel(const __grid_constant__ Work<T, Width> work) {
  // With helpers it waits later, and until then reads only the batch's routing.
  HasHelpers ? ptx::start_beside_previous_kernel() : ptx::wait_for_previous_kernel();
  const unsigned shares = work.p.sizes.groups * work.plan.parts;
  const Segment segment = Segment::of<Pass::kOutputs>(work.p, work.plan, blockIdx.x / shares);
  const Share share(work.p.sizes, work.plan, blockIdx.x % shares);
  const Mover<T, Width, Blocks> mover(work, segment, share, segment.cuts > 0);
  if (HasHelpers) ptx::wait_for_previous_kernel();
  if (segment.index < 0 || segment.sequence.length == 0) return;
  if (segment.sequence.start_slot == kNoSlot) {
    if (!HasHelpers || threadIdx.x < kThreads) mover.zero_outputs(segment.sequence.length);
  } else if constexpr (!HasHelpers) {
    scan_alone(work, segment, share, mover);
  } else if constexpr (kMultipliesTogether<T>) {
    scan_with_helpers(work, segment, share, mover);
  }
}

}  // namespace ebbtide::mamba::prefill
