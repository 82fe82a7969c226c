// What each of a CTA's warpgroups does with its chunks.
#pragma once

#include "delta/prefill/chunk/fused_norm.cuh"
#include "delta/prefill/chunk/prepare_channel_gate.cuh"
#include "delta/prefill/chunk/prepare_head_gate.cuh"
#include "delta/prefill/chunk/producer.cuh"
#include "delta/prefill/chunk/scan.cuh"
#include "delta/prefill/chunk/segments.h"

namespace ebbtide::delta::chunk {

// `warp` counts among all the preparing ones.
template <typename Ring, int Tokens>
__device__ inline void prepare_chunks(Ring& ring, const Params& p, const Norm& norm,
                                      const Work<Tokens>& work, int warp) {
  using Stage = typename Ring::Stage;
  using Preparer =
      std::conditional_t<Stage::kPerChannel, ChannelGatePreparer<Stage>, HeadGatePreparer<Stage>>;
  constexpr int kAvailable = Ring::kPreparers * kWarpgroupWarps / Stage::kPreparingWarps;
  constexpr int kOwnStages = Ring::kStages / Stage::kCtas;
  constexpr int kTeams = kAvailable < kOwnStages ? kAvailable : kOwnStages;
  const int team = warp / Stage::kPreparingWarps;
  if constexpr (Stage::kNormed) stage_norm_weights(ring, norm, warp * kWarpSize + lane_index());
  if (team >= kTeams) return;
  Preparer preparer(p, work, team);
  const int chunks = work.walk.chunks();
  const auto prepare = [&](int chunk) {
    const auto place = ring[chunk];
    place.wait_until_free();
    preparer.prepare(place, work.walk[chunk]);
  };
  if constexpr (Stage::kNormed) {
    Normaliser<Ring> normaliser(ring, p, norm, work, warp);
    Ring::template in_turns<kTeams>(team, chunks + Ring::kStages, [&](int chunk) {
      if (chunk >= Ring::kStages) normaliser.finish(chunk - Ring::kStages);
      if (chunk < chunks) normaliser.prefetch(chunk), prepare(chunk);
    });
  } else {
    Ring::template in_turns<kTeams>(team, chunks, prepare);
  }
}

// The first warpgroup.
template <typename Ring, int Tokens>
__device__ inline void serve_chunks(Ring& ring, const Params& p, const Maps& maps,
                                    const Work<Tokens>& work, int warp) {
  if (warp == 0) {
    return Ring::Stage::kNormed ? supply_values(ring, p, maps, work)
                                : move_values(ring, p, maps, work);
  }
  if constexpr (Ring::Stage::kPerChannel) {
    load_keys_and_channel_gates(ring, p, maps, work, warp - 1);
  } else {
    warp == 1 ? load_keys_and_head_gates(ring, p, maps, work)
              : invert_chunks(ring, work.walk.chunks(), warp - 2);
  }
}

// Where a piece's states come from and go.
struct Ends {
  const char* first;  // null for zeros
  DType first_dtype;
  int checkpoint_slot;
  int last_slot;  // or kNoSlot
};

template <typename Ring, int Tokens>
__device__ inline void scan_chunks(Ring& ring, const Params& p, const Work<Tokens>& work,
                                   const Ends& ends, int index) {
  Scanner scanner;
  if (ends.first) scanner.load(ends.first, ends.first_dtype, work.first_half + index);
  const int chunks = work.walk.chunks();
  int chunk = 0;
#pragma unroll 1
  for (int leg = work.walk.checkpoint ? 0 : 1; leg < 2; ++leg) {
    for (const int end = leg ? chunks : work.walk.before_checkpoint(); chunk < end; ++chunk) {
      scanner.scan(ring[chunk], index);
    }
    if (const int slot = leg ? ends.last_slot : ends.checkpoint_slot; slot != kNoSlot) {
      scanner.store(p.state.at(slot, work.head), p.state.dtype, work.first_half + index);
    }
  }
}

template <typename Ring, int Tokens>
__device__ inline void summarise_chunks(Ring& ring, const Work<Tokens>& work, Joint& next,
                                        int index) {
  Scanner scanner;
  if (index == 1) scanner.set_to_identity(work.first_half);
  for (int chunk = 0; chunk < work.walk.chunks(); ++chunk) scanner.scan(ring[chunk], index);
  scanner.store(reinterpret_cast<char*>(index == 1 ? next.transition : next.state), DType::kFloat32,
                work.first_half);
}

}  // namespace ebbtide::delta::chunk
