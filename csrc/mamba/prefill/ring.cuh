// A ring of stages, which keeps the copies of a segment's chunks ahead of the maths.
#pragma once

#include "common/launch.cuh"
#include "mamba/prefill/stages.cuh"

namespace ebbtide::mamba::prefill {

template <typename Stage>
constexpr int kPortableStages = 3 * sizeof(Stage) <= kPortableSharedBytes ? 3 : 2;

// The stages are the start of dynamic shared memory. Turn n has the segment's nth chunk, which the
// first pass counts from the end.
template <typename T, int Width, int Blocks, Pass P,
          int Count = kPortableStages<Stage<T, Width, Blocks, P>>>
class Ring {
 public:
  using Stages = Stage<T, Width, Blocks, P>[Count];

  __device__ Ring(const Segment& segment, const Mover<T, Width, Blocks>& mover)
      : segment_(segment), mover_(mover) {}

  __device__ static auto& stage(unsigned turn) { return dynamic_shared<Stages>()[turn % Count]; }

  // Fetches the first turns. A barrier has to come before any wait_for_group().
  __device__ void start(int turns = Count - 1) const {
    if (kMultipliesTogether<T> && threadIdx.x == 0) {
      for (auto& stage : dynamic_shared<Stages>()) stage.group_landed.init();
    }
    __syncwarp();  // racecheck credits the whole warp with that
#pragma unroll 1
    for (int turn = 0; turn < turns; ++turn) fetch(turn);
  }

  // Every call commits a group of copies, even an empty one, so that a wait can count them.
  __device__ void fetch(int turn) const {
    if (turn < segment_.turns())
      mover_.fetch(stage(turn), index(turn), segment_.chunks[index(turn)]);
    ptx::commit_copies();
  }

  // For a CTA whose warps all do everything. After the barrier this turn's chunk has landed, and
  // every warp has left the last one's stage.
  __device__ auto& enter(int turn, bool stores) const {
    ptx::wait_for_copy_groups<Count - 2>();
    __syncthreads();
    if (stores && turn > 0) store_rows(turn - 1);
    fetch(turn + Count - 1);
    return wait_for_group(turn);
  }

  __device__ void store_last_rows() const {
    __syncthreads();
    store_rows(segment_.turns() - 1);
  }

  __device__ static auto& wait_for_group(unsigned turn) {
    if constexpr (kMultipliesTogether<T>) stage(turn).group_landed.wait(turn / Count);
    return stage(turn);
  }

  __device__ void store_rows(int turn) const {
    mover_.store_rows(stage(turn).rows, segment_.chunks[index(turn)]);
  }

 private:
  __device__ int index(int turn) const {
    return P == Pass::kUpdates ? segment_.end - 1 - turn : segment_.begin + turn;
  }

  const Segment& segment_;
  const Mover<T, Width, Blocks>& mover_;
};

}  // namespace ebbtide::mamba::prefill
