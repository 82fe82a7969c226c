// The warps that bring chunks into the ring and take outputs from it.
#pragma once

#include "delta/prefill/chunk/head_gates.cuh"
#include "delta/prefill/chunk/shared.cuh"
#include "delta/prefill/chunk/work.cuh"

namespace ebbtide::delta::chunk {

template <typename Tile>
__device__ inline void load_tile(Rows<Tile> rows, const CUtensorMap& map, int4 corner,
                                 ptx::BulkCopies& copies) {
#pragma unroll
  for (int block = 0; block < Tile::kBlocks; ++block, corner.x += kRowBytes) {
    copies.copy_box(rows.tile.bytes + (block * Tile::kHeight + rows.first) * kRowBytes, &map,
                    corner);
  }
}

// One thread.
template <typename Place, int Tokens>
__device__ inline void load_keys(const Place& place, const Maps& maps, const Work<Tokens>& work,
                                 Span span) {
  auto& stage = place.stage;
  using Stage = std::remove_reference_t<decltype(stage)>;
  ptx::BulkCopies& copies = place.barriers.keys_loaded;
  if constexpr (Stage::kPerChannel) {
    copies.expect(sizeof(stage.qk) + sizeof(stage.g));
    load_tile(Rows<decltype(stage.g)>{stage.g}, maps.g,
              {0, span.first_token, work.member, work.key_head}, copies);
  } else {
    copies.expect((1 + Stage::kOutputs) * sizeof(stage.k));
  }
  load_tile(stage.keys(), maps.k, {0, span.first_token, 0, work.key_head}, copies);
  if (Stage::kOutputs)
    load_tile(stage.queries(), maps.q, {0, span.first_token, 0, work.key_head}, copies);
}

constexpr int kChannelLoadingWarps = kWarpgroupWarps - 1;

// The warps take chunks in turn, since beta makes each wait for global memory.
template <typename Ring, int Tokens>
__device__ inline void load_keys_and_channel_gates(Ring& ring, const Params& p, const Maps& maps,
                                                   const Work<Tokens>& work, int warp) {
  Ring::template in_turns<kChannelLoadingWarps>(warp, work.walk.chunks(), [&](int chunk) {
    const auto place = ring[chunk];
    const Span span = work.walk[chunk];
    const Gates& gates = p.gates;
    Scalar given;  // past the chunk's end, the zeros in k make up for any beta
    if (lane_index() < span.count) {
      given.fetch(gates.beta.at(span.first_token + lane_index(), work.key_head, work.member),
                  gates.beta.dtype);
    }
    place.wait_until_free();
    if (lane_index() == 0) load_keys(place, maps, work, span);
    const float beta = given.value(gates.beta.dtype);
    if (lane_index() < Tokens) {
      place.stage.beta[lane_index()] = (gates.a_log ? sigmoid(beta) : beta) * gates.beta_scale;
    }
    arrive_as_warp(place.barriers.keys_loaded);
  });
}

// One warp. GDN's ring is short, so all that can be done before a stage is free is done then.
template <typename Ring, int Tokens>
__device__ inline void load_keys_and_head_gates(Ring& ring, const Params& p, const Maps& maps,
                                                const Work<Tokens>& work) {
  HeadGates gates(p, work);
#pragma unroll 1
  for (int chunk = 0; chunk < work.walk.chunks(); ++chunk) {
    const auto place = ring[chunk];
    const Span span = work.walk[chunk];
    const HeadGates::Values values = gates.advance(span, work.walk[chunk + 1]);
    place.wait_until_free();
    if (lane_index() == 0) load_keys(place, maps, work, span);
    values.store(place.stage);
    arrive_as_warp(place.barriers.keys_loaded);
  }
}

// TMA can't stop at a short chunk's end. One warp calls move(shared, global, t) instead, for every
// 16 bytes of the first `count` tokens.
template <typename Stage, typename Move>
__device__ inline void move_by_hand(Stage& stage, const View<4>& tensor,
                                    const Work<Stage::kTokens>& work, int first_token, int count,
                                    Move move) {
  constexpr int kHalfChunks = kRowBytes / 16, kRowChunks = Stage::kHalves * kHalfChunks;
#pragma unroll 1
  for (unsigned i = lane_index(); i < count * kRowChunks; i += kWarpSize) {
    const int t = i / kRowChunks, chunk = i % kRowChunks;
    auto& tile = stage.v[chunk / kHalfChunks];
    char* row = tensor.at(first_token + t, work.key_head, work.member);
    move(reinterpret_cast<uint4*>(tile.bytes + tile.offset(t, chunk % kHalfChunks)),
         reinterpret_cast<uint4*>(row) + work.first_half * kHalfChunks + chunk, t);
  }
}

template <int Tokens>
__device__ inline int4 corner_of_values(const Work<Tokens>& work, Span span, int half) {
  return {(work.first_half + half) * kRowBytes, span.first_token, work.member, work.key_head};
}

// One warp. Past a short chunk's end the keys are zeros, so any values would do but small ones,
// which call for the wide solve.
template <typename Place, int Tokens>
__device__ inline void load_values(const Place& place, const Params& p, const Maps& maps,
                                   const Work<Tokens>& work, Span span) {
  auto& stage = place.stage;
  ptx::BulkCopies& copies = place.barriers.values_loaded;
  if (span.count < Tokens) {
    move_by_hand(stage, p.v, work, span.first_token, Tokens,
                 [&](uint4* shared, uint4* global, int t) {
                   constexpr uint32_t kOnes = 0x3f803f80;
                   if (t < span.count) return ptx::copy_async(shared, global);
                   *shared = {kOnes, kOnes, kOnes, kOnes};
                 });
    ptx::wait_for_copies();
    copies.arrive();
  } else if (lane_index() == 0) {
    copies.expect(sizeof(stage.v));
#pragma unroll
    for (int half = 0; half < stage.kHalves; ++half) {
      load_tile(Rows<ValueTile<Tokens>>{stage.v[half]}, maps.v, corner_of_values(work, span, half),
                copies);
    }
  } else {
    copies.arrive();
  }
}

// One warp.
template <typename Stage, int Tokens>
__device__ inline void store_chunk(Stage& stage, const Params& p, const Maps& maps,
                                   const Work<Tokens>& work, Span span) {
  if (span.count < Tokens) {
    move_by_hand(stage, p.out, work, span.first_token, span.count,
                 [](uint4* shared, uint4* global, int) { *global = *shared; });
    ptx::BulkCopies::follow_reads();
  } else if (lane_index() == 0) {
#pragma unroll
    for (int half = 0; half < Stage::kHalves; ++half) {
      ptx::store_box(&maps.out, corner_of_values(work, span, half), &stage.v[half]);
    }
  }
}

// One warp. A chunk's outputs replace its values, so the next values there wait for that store.
template <typename Ring, int Tokens>
__device__ inline void move_values(Ring& ring, const Params& p, const Maps& maps,
                                   const Work<Tokens>& work) {
  // Where chunks are short, waiting for each store in turn would hold the scan up.
  constexpr int kPending = Ring::Stage::kPerChannel ? 2 : 0;
  const int chunks = work.walk.chunks();
#pragma unroll 1
  for (int chunk = kPending - Ring::kStages; chunk < chunks; ++chunk) {
    if (chunk >= 0) {
      const auto place = ring[chunk];
      place.wait(&StageBarriers::scanned);
      ptx::fence_async_proxy();  // for the scanners, which have no time to spare
      if (Ring::Stage::kOutputs) store_chunk(place.stage, p, maps, work, work.walk[chunk]);
      ptx::drain_box_stores<kPending>();
      __syncwarp();
    }
    if (const int next = chunk - kPending + Ring::kStages; next < chunks) {
      load_values(ring[next], p, maps, work, work.walk[next]);
    }
    __syncwarp();
  }
  ptx::drain_box_stores<0>();
}

// One warp, where the norm takes the outputs away.
template <typename Ring, int Tokens>
__device__ inline void supply_values(Ring& ring, const Params& p, const Maps& maps,
                                     const Work<Tokens>& work) {
#pragma unroll 1
  for (int chunk = 0; chunk < work.walk.chunks(); ++chunk) {
    const auto place = ring[chunk];
    ring.norm.emptied(chunk).wait(place.round - 1);
    ptx::BulkCopies::follow_reads();
    load_values(place, p, maps, work, work.walk[chunk]);
    __syncwarp();
  }
}

}  // namespace ebbtide::delta::chunk
