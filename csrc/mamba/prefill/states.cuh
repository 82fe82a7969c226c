// Where a warp's blocks are in global memory: in the pool, and among the first pass's updates.
#pragma once

#include "mamba/prefill/block.cuh"
#include "mamba/prefill/stages.cuh"

namespace ebbtide::mamba::prefill {

template <typename T, int Width, int Blocks>
class States {
 public:
  __device__ States(const Work<T, Width>& work, const Segment& segment, const Share& share)
      : work_(work), segment_(segment), share_(share) {}

  // Calls visit(block) for those of the warp's blocks that exist.
  template <typename Visit>
  __device__ void each_block(Visit visit) const {
#pragma unroll
    for (int block = 0; block < Blocks; ++block) {
      if (share_.first_block + offset(block) < share_.end_block) visit(block);
    }
  }

  // Only a sequence's first segment has an initial state. Otherwise these leave `state` as it is.
  __device__ void load_initial(Block<Width>& state, int block) const {
    if (resumes()) state.load(initial(block), work_.p.state.dtype, work_.p.sizes.dstate);
  }

  __device__ void add_initial(Block<Width>& state, int block, float decay) const {
    if (resumes()) state.add(initial(block), work_.p.state.dtype, work_.p.sizes.dstate, decay);
  }

  __device__ void store(Block<Width>& state, int block, int slot) const {
    state.store(in_pool(slot, block), work_.p.state.dtype, work_.p.sizes.dstate);
  }

  // What the sequence's segment `index` does to the block.
  __device__ BlockUpdate<Width>& update_of(int index, int block) const {
    const int64_t group = int64_t{segment_.number_of(index)} * work_.p.sizes.groups + share_.group;
    const int64_t first = group * work_.plan.group_blocks + share_.first_block;
    return work_.workspace.updates[first + offset(block)];
  }

 private:
  __device__ static int offset(int block) { return block_offset<Blocks>(block); }

  __device__ bool resumes() const {
    return segment_.index == 0 && has_initial_state(work_.p.prompts, segment_.sequence);
  }

  __device__ const char* initial(int block) const {
    return in_pool(segment_.sequence.start_slot, block);
  }

  __device__ char* in_pool(int slot, int block) const {
    const auto place = share_.place(work_.p.sizes, offset(block));
    return work_.p.state.at(slot, place.head, place.row);
  }

  const Work<T, Width>& work_;
  const Segment& segment_;
  const Share& share_;
};

}  // namespace ebbtide::mamba::prefill
