// The first pass over a cut sequence. It finds what each segment does to the state, and leaves the
// conv's results in `out` for the scan.
//
// It takes the chunks from last to first, and scales each one's x by the later ones' decay. The
// sums then need no scaling, so no product waits for another.
//
// Grid: for each segment, the CTAs that share its groups' blocks. A warp has one block.
#pragma once

#include "mamba/prefill/inputs.cuh"
#include "mamba/prefill/ring.cuh"
#include "mamba/prefill/states.cuh"
#include "mamba/prefill/warpgroup.cuh"

namespace ebbtide::mamba::prefill {

// Tensor cores truncate, which over thousands of chunks with little decay would shrink the sums. So
// after this many they are set aside in the update, and start again from zero.
constexpr int kRunTurns = 64;

template <typename T, int Width>
class Updates {
 public:
  __device__ Updates(const Work<T, Width>& work, const Share& share)
      : inputs_(work, share), head_(share.place(work.p.sizes, own_warp()).staged_head) {}

  // Adds the chunk before those so far. It leaves the conv's results in the rows.
  template <bool Convolves>
  __device__ void add(Stage<T, Width, 1, Pass::kUpdates>& stage) {
    const Gates& gates = stage.heads[head_];
    Squares x;
    typename Operands<T>::Left writes[1][kHalves];
    inputs_.template load<Convolves>(x, stage.rows, 0);
    scale_inputs<T>(writes[0], x, gates, decay_);
    decay_ *= gates.decay();
    if constexpr (kMultipliesTogether<T>) {
      Warpgroup<T, Width>::start_adding(sums_[0], writes[0], stage.group);
    } else {
      update_blocks(sums_, [](int) { return 1.f; }, writes, stage.group);
    }
    if constexpr (Convolves) replace_inputs<T>(stage.rows, x, 0);
    if constexpr (kMultipliesTogether<T>) Warpgroup<T, Width>::wait_for(sums_[0].squares);
  }

  // Ends a run. A first segment's update includes the initial state, which is older than all runs.
  __device__ void store(const States<T, Width, 1>& states, int segment, bool is_first,
                        bool is_last) {
    states.each_block([&](int block) {
      BlockUpdate<Width>& update = states.update_of(segment, block);
      if (!is_first) sums_[0].apply(update, 1);
      if (is_last) states.add_initial(sums_[0], block, decay_);
      sums_[0].store(update, decay_);
    });
    sums_[0] = {};
  }

 private:
  const Inputs<T, 1> inputs_;
  const int head_;  // in a stage
  Block<Width> sums_[1];
  float decay_ = 1;  // over the chunks so far
};

template <typename T, int Width>
__global__ void __launch_bounds__(kThreads, kIsNarrowBf16<T, Width> ? 4 : 2)
    updates_kernel(const __grid_constant__ Work<T, Width> work) {
  ptx::wait_for_previous_kernel();
  const unsigned shares = work.p.sizes.groups * work.plan.parts;
  const Segment segment = Segment::of<Pass::kUpdates>(work.p, work.plan, blockIdx.x / shares);
  if (segment.index < 0) return;
  const Share share(work.p.sizes, work.plan, blockIdx.x % shares);
  const Mover<T, Width, 1> mover(work, segment, share, false);
  const Ring<T, Width, 1, Pass::kUpdates> ring(segment, mover);
  ring.start();
  Updates<T, Width> updates(work, share);
  const auto run = [&]<bool Convolves>(int begin, int end) {
#pragma unroll 1
    for (int turn = begin; turn < end; ++turn) {
      updates.template add<Convolves>(ring.enter(turn, Convolves));
    }
  };
  int end = 0;
  do {  // Even a segment without chunks has an update.
    const int begin = end;
    end = min(begin + kRunTurns, segment.turns());
    work.conv.weight ? run.template operator()<true>(begin, end)
                     : run.template operator()<false>(begin, end);
    updates.store({work, segment, share}, segment.index, begin == 0, end == segment.turns());
  } while (end < segment.turns());
  if (work.conv.weight && end > 0) ring.store_last_rows();
}

}  // namespace ebbtide::mamba::prefill
