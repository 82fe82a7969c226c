// The prefill's scan, with the conv of x. It keeps states in registers from chunk to chunk.
//
// Grid: for each segment, the CTAs that share its groups' blocks.
#pragma once

#include "common/launch.cuh"
#include "mamba/prefill/warp.cuh"

namespace ebbtide::mamba::prefill {

template <typename T, int Width, int Blocks, Pass P>
class Scan {
 public:
  using Shared = Stages<T, Width, Blocks>;
  static_assert(sizeof(Shared) <= kPortableSharedBytes);

  __device__ Scan(const Work<T, Width>& work, const Segment& segment, const Share& share,
                  const Mover<T, Width, Blocks>& mover)
      : work_(work), segment_(segment), share_(share), mover_(mover) {}

  __device__ void run() {
    if (kMultipliesTogether<T> && threadIdx.x == 0) {
      for (auto& stage : dynamic_shared<Shared>().stages) stage.group_landed.init();
    }
#pragma unroll 1
    for (int i = 0; i < Shared::kCount - 1; ++i) fetch(segment_.begin + i, i);
    Warp<T, Width, Blocks> warp(work_, share_);
    const Prefill& p = work_.p;
    const bool is_first = segment_.index == 0;
    if (is_first && has_initial_state(p.prompts, segment_.sequence)) {
      each_block(warp, [&](Block<Width>& block, int offset) {
        block.load(in_pool(segment_.sequence.start_slot, offset), p.state.dtype, p.sizes.dstate);
      });
    }

    if constexpr (P == Pass::kUpdates) {
      advance(warp, segment_.begin, segment_.end);
      each_block(warp, [&](Block<Width>& block, int offset) {
        block.store(update_of(segment_.index, offset), decays_[offset % Blocks]);
      });
    } else {
      apply_updates(warp, 0, segment_.index);
      // The first segment stores the last state, since it alone reads the slot.
      const int checkpoint = segment_.chunks.before_checkpoint();
      const bool has_checkpoint = segment_.begin < checkpoint && checkpoint <= segment_.end;
      int chunk = segment_.begin;
#pragma unroll 1
      for (int is_last = !has_checkpoint; is_last < 2; ++is_last) {
        const int end = is_last ? segment_.end : checkpoint;
        advance(warp, chunk, end);
        chunk = end;
        if (is_last && !is_first) return;
        if (is_last) apply_updates(warp, 1, segment_.cuts + 1);
        const int slot = is_last ? segment_.sequence.start_slot : segment_.checkpoint.slot;
        each_block(warp, [&](Block<Width>& block, int offset) {
          block.store(in_pool(slot, offset), p.state.dtype, p.sizes.dstate);
        });
      }
    }
  }

 private:
  // Every call commits a group of copies, even an empty one, so that advance() can count them.
  __device__ void fetch(int index, int stage) const {
    if (index < segment_.end)
      mover_.template fetch<P>(dynamic_shared<Shared>().stages[stage], index,
                               segment_.chunks[index]);
    ptx::commit_copies();
  }

  __device__ void advance(Warp<T, Width, Blocks>& warp, int begin, int end) {
    const int own = warp_index();
    const bool has_blocks = share_.first_block + own * Blocks < share_.end_block;
#pragma unroll 1
    for (int index = begin; index < end; ++index) {
      // After the barrier this chunk has landed, and every warp has left the last one's stage.
      ptx::wait_for_copy_groups<Shared::kCount - 2>();
      __syncthreads();
      fetch(index + Shared::kCount - 1, (stage_ == 0 ? Shared::kCount : stage_) - 1);
      auto& stage = dynamic_shared<Shared>().stages[stage_];
      stage_ = stage_ == Shared::kCount - 1 ? 0 : stage_ + 1;
      if constexpr (kMultipliesTogether<T>) {
        stage.group_landed.wait(unsigned(index - segment_.begin) / Shared::kCount);
      } else if (!has_blocks) {
        continue;
      }
      if (work_.conv.weight) {
        warp.template advance<P, true>(stage, stage.rows[own]);
      } else {
        warp.template advance<P, false>(stage, stage.rows[own]);
      }
      if constexpr (P == Pass::kOutputs) {
        mover_.store_outputs(stage.rows[own], segment_.chunks[index]);
      } else {
#pragma unroll
        for (int block = 0; block < Blocks; ++block) decays_[block] *= warp.decay(stage, block);
      }
    }
  }

  __device__ void apply_updates(Warp<T, Width, Blocks>& warp, int begin, int end) const {
#pragma unroll 1
    for (int index = begin; index < end; ++index)
      each_block(warp,
                 [&](Block<Width>& block, int offset) { block.apply(update_of(index, offset)); });
  }

  // Calls visit(block, its offset in the CTA's share).
  template <typename Visit>
  __device__ void each_block(Warp<T, Width, Blocks>& warp, Visit visit) const {
#pragma unroll
    for (int block = 0; block < Blocks; ++block) {
      const int offset = threadIdx.x / kWarpSize * Blocks + block;
      if (share_.first_block + offset < share_.end_block) visit(warp.blocks[block], offset);
    }
  }

  __device__ char* in_pool(int slot, int offset) const {
    const auto place = share_.place(work_.p.sizes, offset);
    return work_.p.state.at(slot, place.head, place.row);
  }

  __device__ BlockUpdate<Width>& update_of(int index, int offset) const {
    const int64_t group = int64_t{segment_.number_of(index)} * work_.p.sizes.groups + share_.group;
    return work_.workspace.updates[group * work_.plan.group_blocks + share_.first_block + offset];
  }

  const Work<T, Width>& work_;
  const Segment& segment_;
  const Share& share_;
  const Mover<T, Width, Blocks>& mover_;
  int stage_ = 0;
  float decays_[2] = {1, 1};  // each block's, over the segment so far
};

template <typename T, int Width, int Blocks, Pass P>
__global__ void __launch_bounds__(kThreads, 2)
    scan_kernel(const __grid_constant__ Work<T, Width> work) {
  ptx::wait_for_previous_kernel();
  const unsigned shares = work.p.sizes.groups * work.plan.parts;
  const Segment segment = Segment::of<P>(work.p, work.plan, blockIdx.x / shares);
  if (segment.index < 0 || segment.sequence.length == 0) return;
  const Share share(work.p.sizes, work.plan, blockIdx.x % shares);
  const Mover<T, Width, Blocks> mover(work, segment, share);
  if (segment.sequence.start_slot == kNoSlot) return mover.zero_outputs(segment.sequence.length);
  Scan<T, Width, Blocks, P>(work, segment, share, mover).run();
}

}  // namespace ebbtide::mamba::prefill
