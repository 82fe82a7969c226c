// The roles of a CTA's warpgroups. The producer moves chunks in and out of the ring, preparers do
// the work that doesn't depend on the state, and scanners carry the state from chunk to chunk.
#pragma once

#include "delta/prefill/chunk/fused_norm.cuh"
#include "delta/prefill/chunk/prepare_channel_gate.cuh"
#include "delta/prefill/chunk/prepare_head_gate.cuh"
#include "delta/prefill/chunk/producer.cuh"
#include "delta/prefill/chunk/scan.cuh"
#include "delta/prefill/chunk/segments.h"

namespace ebbtide::delta::chunk {

// `warp` is the index among all preparer warps.
template <typename Ring, int Tokens>
__device__ inline void prepare_chunks(Ring& ring, const Params& p, const Norm& norm,
                                      const Work<Tokens>& work, int warp) {
  using Stage = typename Ring::Stage;
  using Preparer =
      std::conditional_t<Stage::kPerChannel, ChannelGatePreparer<Stage>, HeadGatePreparer<Stage>>;
  constexpr int kAvailable = Ring::kPreparers * kWarpgroupWarps / Stage::kPreparingWarps;
  constexpr int kOwnStages = Ring::kStages / Stage::kCtas;
  constexpr int kWorkers = kAvailable < kOwnStages ? kAvailable : kOwnStages;
  const int worker = warp / Stage::kPreparingWarps;
  if constexpr (Stage::kNormed) stage_norm_weights(ring, norm, warp * kWarpSize + lane_index());
  if (worker >= kWorkers) return;
  Preparer preparer(p, work, worker);
  const int chunks = work.range.chunks();
  const auto prepare = [&](int chunk) {
    const auto handle = ring[chunk];
    handle.wait_until_free();
    preparer.prepare(handle, work.range[chunk]);
  };
  if constexpr (Stage::kNormed) {
    Normaliser<Ring> normaliser(ring, p, norm, work, warp);
    Ring::template round_robin<kWorkers>(worker, chunks + Ring::kStages, [&](int chunk) {
      if (chunk >= Ring::kStages) normaliser.finish(chunk - Ring::kStages);
      if (chunk < chunks) normaliser.prefetch(chunk), prepare(chunk);
    });
  } else {
    Ring::template round_robin<kWorkers>(worker, chunks, prepare);
  }
}

// The producer is the first warpgroup, and each of its warps has its own job.
template <typename Ring, int Tokens>
__device__ inline void produce_chunks(Ring& ring, const Params& p, const Maps& maps,
                                      const Work<Tokens>& work, int warp) {
  if (warp == 0) {
    return Ring::Stage::kNormed ? load_values_for_norm(ring, p, maps, work)
                                : load_values_and_store_outputs(ring, p, maps, work);
  }
  if constexpr (Ring::Stage::kPerChannel) {
    load_keys_and_channel_gates(ring, p, maps, work, warp - 1);
  } else {
    warp == 1 ? load_keys_and_head_gates(ring, p, maps, work)
              : invert_chunks(ring, work.range.chunks(), warp - 2);
  }
}

// Where a segment reads its initial state, and where it stores its checkpoint and its final state.
struct StateEndpoints {
  const char* first;  // the initial state, or null for zeros
  DType first_dtype;
  int checkpoint_slot;
  int last_slot;  // kNoSlot if the final state isn't stored
};

template <typename Ring, int Tokens>
__device__ inline void scan_chunks(Ring& ring, const Params& p, const Work<Tokens>& work,
                                   const StateEndpoints& endpoints, int index) {
  Scanner scanner;
  if (endpoints.first)
    scanner.load(endpoints.first, endpoints.first_dtype, work.first_half + index);
  const int chunks = work.range.chunks();
  int chunk = 0;
#pragma unroll 1
  for (int pass = work.range.checkpoint ? 0 : 1; pass < 2; ++pass) {
    for (const int end = pass ? chunks : work.range.before_checkpoint(); chunk < end; ++chunk) {
      scanner.scan(ring[chunk], index);
    }
    if (const int slot = pass ? endpoints.last_slot : endpoints.checkpoint_slot; slot != kNoSlot) {
      scanner.store(p.state.at(slot, work.head), p.state.dtype, work.first_half + index);
    }
  }
}

template <typename Ring, int Tokens>
__device__ inline void summarise_chunks(Ring& ring, const Work<Tokens>& work, SegmentBoundary& next,
                                        int index) {
  Scanner scanner;
  if (index == 1) scanner.set_to_identity(work.first_half);
  for (int chunk = 0; chunk < work.range.chunks(); ++chunk) scanner.scan(ring[chunk], index);
  scanner.store(reinterpret_cast<char*>(index == 1 ? next.transition : next.state), DType::kFloat32,
                work.first_half);
}

}  // namespace ebbtide::delta::chunk
