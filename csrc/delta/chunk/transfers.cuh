// The warps that bring chunks into the ring and take outputs from it.
#pragma once

#include "delta/chunk/shared.cuh"
#include "delta/chunk/work.cuh"
#include "delta/gates.cuh"

namespace ebbtide::delta::chunk {

constexpr int kLoadingWarps = kWarpgroupWarps - 1;

template <typename Tile>
__device__ inline void load_tile(Tile& tile, const CUtensorMap& map, int4 corner,
                                 ptx::BulkCopies& copies) {
#pragma unroll
  for (int block = 0; block < Tile::kBlocks; ++block, corner.x += kRowBytes) {
    copies.copy_box(tile.bytes + block * Tile::kHeight * kRowBytes, &map, corner);
  }
}

// Tokens past the chunk's end neither decay nor write.
template <typename Stage>
__device__ inline void stage_head_gates(Stage& stage, const Params& p,
                                        const Work<Stage::kTokens>& work, Span span) {
  // A decay below this is 0 in fp32. Without the limit, it would swamp the later ones in the sum.
  constexpr float kLowest = -128.f;
  float total = 0.f;
#pragma unroll 1
  for (int t = lane_index(); t < Stage::kTokens; t += kWarpSize) {
    GateValues gate{};
    if (t < span.count) {
      GateInputs inputs;
      inputs.fetch(p, span.first_token + t, work.key_head, work.member, 0);
      gate = inputs.values(p.gates);
    }
    float sum = gate.log_decay * kLog2e;
    if (sum < kLowest) sum = kLowest;
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const float earlier = __shfl_up_sync(kAllLanes, sum, distance);
      if (lane_index() >= distance) sum += earlier;
    }
    stage.log_decay[t] = sum += total;
    stage.beta[t] = gate.beta * p.gates.beta_scale;
    total = __shfl_sync(kAllLanes, sum, kWarpSize - 1);
  }
}

// The loading warps take chunks in turn, since GDN's gates make each wait for global memory.
template <typename Ring, int Tokens>
__device__ inline void load_keys(Ring& ring, const Params& p, const Maps& maps,
                                 const Work<Tokens>& work, int warp) {
  using Stage = typename Ring::Stage;
  static_assert(kLoadingWarps <= Ring::kStages,
                "a warp must not get two rounds ahead of a barrier");
  for (int chunk = warp; chunk < work.walk.chunks(); chunk += kLoadingWarps) {
    const auto place = ring[chunk];
    Stage& stage = place.stage;
    ptx::BulkCopies& copies = place.barriers.keys_loaded;
    const Span span = work.walk[chunk];
    place.wait_until_free();
    if (lane_index() == 0) {
      if constexpr (Stage::kPerChannel) {
        copies.expect(2 * sizeof(stage.k) + sizeof(stage.g));
        load_tile(stage.g, maps.g, {0, span.first_token, work.member, work.key_head}, copies);
      } else {
        copies.expect(2 * sizeof(stage.k));
      }
      load_tile(stage.k, maps.k, {0, span.first_token, 0, work.key_head}, copies);
      load_tile(stage.q, maps.q, {0, span.first_token, 0, work.key_head}, copies);
    }
    __syncwarp();
    if constexpr (!Stage::kPerChannel) {
      stage_head_gates(stage, p, work, span);
      __syncwarp();
      if (lane_index() == 0) copies.arrive();
    }
  }
}

// TMA would write past the end of a short chunk.
template <typename Stage>
__device__ inline void store_short_chunk(const Stage& stage, const Params& p,
                                         const Work<Stage::kTokens>& work, Span span) {
  constexpr int kHalfChunks = kRowBytes / 16, kRowChunks = Stage::kHalves * kHalfChunks;
#pragma unroll 1
  for (unsigned i = lane_index(); i < span.count * kRowChunks; i += kWarpSize) {
    const int t = i / kRowChunks, chunk = i % kRowChunks;
    const auto& tile = stage.v[chunk / kHalfChunks];
    char* row = p.out.at(span.first_token + t, work.key_head, work.member);
    reinterpret_cast<uint4*>(row)[work.first_half * kHalfChunks + chunk] =
        *reinterpret_cast<const uint4*>(tile.bytes + tile.offset(t, chunk % kHalfChunks));
  }
  ptx::BulkCopies::follow_reads();
}

// One warp. A chunk's outputs replace its values, so the next values there wait for that store.
template <typename Ring, int Tokens>
__device__ inline void move_values(Ring& ring, const Params& p, const Maps& maps,
                                   const Work<Tokens>& work) {
  constexpr int kHalves = Ring::Stage::kHalves;
  const auto corner = [&](Span span, int half) {
    return int4{(work.first_half + half) * kRowBytes, span.first_token, work.member, work.key_head};
  };
  // Where chunks are short, waiting for each store in turn would hold the scan up.
  constexpr int kPending = Ring::Stage::kPerChannel ? 2 : 0;
  const int chunks = work.walk.chunks();
#pragma unroll 1
  for (int chunk = kPending - Ring::kStages; chunk < chunks; ++chunk) {
    if (chunk >= 0) {
      const auto place = ring[chunk];
      const Span span = work.walk[chunk];
      place.wait(&StageBarriers::scanned);
      if (span.count < Tokens) {
        store_short_chunk(place.stage, p, work, span);
      } else if (lane_index() == 0) {
#pragma unroll
        for (int half = 0; half < kHalves; ++half) {
          ptx::store_box(&maps.out, corner(span, half), &place.stage.v[half]);
        }
      }
      ptx::drain_box_stores<kPending>();
      __syncwarp();
    }
    if (const int next = chunk - kPending + Ring::kStages; next < chunks && lane_index() == 0) {
      const auto place = ring[next];
      place.barriers.values_loaded.expect(sizeof(place.stage.v));
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        load_tile(place.stage.v[half], maps.v, corner(work.walk[next], half),
                  place.barriers.values_loaded);
      }
    }
    __syncwarp();
  }
  ptx::drain_box_stores<0>();
}

}  // namespace ebbtide::delta::chunk
