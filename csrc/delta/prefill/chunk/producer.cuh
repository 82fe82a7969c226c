// The producer warps that load chunks into the ring and store their outputs.
#pragma once

#include "delta/prefill/chunk/head_gates.cuh"
#include "delta/prefill/chunk/shared.cuh"
#include "delta/prefill/chunk/work.cuh"

namespace ebbtide::delta::chunk {

template <typename Tile>
__device__ inline void load_tile(Rows<Tile> rows, const CUtensorMap& map, int4 coordinates,
                                 ptx::Mbarrier& barrier) {
#pragma unroll
  for (int block = 0; block < Tile::kBlocks; ++block, coordinates.x += kRowBytes) {
    barrier.tma_load(rows.tile.bytes + (block * Tile::kHeight + rows.first) * kRowBytes, &map,
                     coordinates);
  }
}

// One thread starts the TMA loads of a chunk's k and q, and of KDA's g.
template <typename StageHandle, int Tokens>
__device__ inline void load_keys(const StageHandle& handle, const Maps& maps,
                                 const Work<Tokens>& work, Span span) {
  auto& stage = handle.stage;
  using Stage = std::remove_reference_t<decltype(stage)>;
  ptx::Mbarrier& barrier = handle.barriers.keys_loaded;
  if constexpr (Stage::kPerChannel) {
    barrier.expect_bytes(sizeof(stage.qk) + sizeof(stage.g));
    load_tile(Rows<decltype(stage.g)>{stage.g}, maps.g,
              {0, span.first_token, work.member, work.key_head}, barrier);
  } else {
    barrier.expect_bytes((1 + Stage::kOutputs) * sizeof(stage.k));
  }
  load_tile(stage.keys(), maps.k, {0, span.first_token, 0, work.key_head}, barrier);
  if (Stage::kOutputs)
    load_tile(stage.queries(), maps.q, {0, span.first_token, 0, work.key_head}, barrier);
}

constexpr int kChannelLoadingWarps = kWarpgroupWarps - 1;

// KDA's loading warps take chunks round-robin, since each stalls on its load of beta.
template <typename Ring, int Tokens>
__device__ inline void load_keys_and_channel_gates(Ring& ring, const Params& p, const Maps& maps,
                                                   const Work<Tokens>& work, int warp) {
  Ring::template round_robin<kChannelLoadingWarps>(warp, work.range.chunks(), [&](int chunk) {
    const auto handle = ring[chunk];
    const Span span = work.range[chunk];
    const Gates& gates = p.gates;
    Scalar given;  // past the chunk's end k is zero, so any beta will do
    if (lane_index() < span.count) {
      given.fetch(gates.beta.at(span.first_token + lane_index(), work.key_head, work.member),
                  gates.beta.dtype);
    }
    handle.wait_until_free();
    if (lane_index() == 0) load_keys(handle, maps, work, span);
    const float beta = given.value(gates.beta.dtype);
    if (lane_index() < Tokens) {
      handle.stage.beta[lane_index()] = (gates.a_log ? sigmoid(beta) : beta) * gates.beta_scale;
    }
    arrive_as_warp(handle.barriers.keys_loaded);
  });
}

// GDN's loading warp. Its ring is short, so it computes the gates before it waits for a stage.
template <typename Ring, int Tokens>
__device__ inline void load_keys_and_head_gates(Ring& ring, const Params& p, const Maps& maps,
                                                const Work<Tokens>& work) {
  HeadGates gates(p, work);
#pragma unroll 1
  for (int chunk = 0; chunk < work.range.chunks(); ++chunk) {
    const auto handle = ring[chunk];
    const Span span = work.range[chunk];
    const HeadGates::Values values = gates.advance(span, work.range[chunk + 1]);
    handle.wait_until_free();
    if (lane_index() == 0) load_keys(handle, maps, work, span);
    values.store(handle.stage);
    arrive_as_warp(handle.barriers.keys_loaded);
  }
}

// TMA can't stop at a short chunk's end, so one warp calls move(shared, global) for every 16
// bytes of the stage's first `count` rows. Rows past the span's end go with its last token.
template <typename Stage, typename Move>
__device__ inline void copy_without_tma(Stage& stage, const View<4>& tensor,
                                        const Work<Stage::kTokens>& work, Span span, int count,
                                        Move move) {
  constexpr int kHalfChunks = kRowBytes / 16, kRowChunks = Stage::kHalves * kHalfChunks;
#pragma unroll 1
  for (unsigned i = lane_index(); i < count * kRowChunks; i += kWarpSize) {
    const int t = i / kRowChunks, chunk = i % kRowChunks;
    auto& tile = stage.v[chunk / kHalfChunks];
    char* row = tensor.at(span.first_token + min(t, span.count - 1), work.key_head, work.member);
    move(reinterpret_cast<uint4*>(tile.bytes + tile.offset(t, chunk % kHalfChunks)),
         reinterpret_cast<uint4*>(row) + work.first_half * kHalfChunks + chunk);
  }
}

template <int Tokens>
__device__ inline int4 value_coordinates(const Work<Tokens>& work, Span span, int half) {
  return {(work.first_half + half) * kRowBytes, span.first_token, work.member, work.key_head};
}

// One warp loads a chunk's values. Past a short chunk's end the keys are zeros, so the values don't
// affect the result. They repeat the last token's, since values of a very different size would
// trigger the TF32 solve.
template <typename StageHandle, int Tokens>
__device__ inline void load_values(const StageHandle& handle, const Params& p, const Maps& maps,
                                   const Work<Tokens>& work, Span span) {
  auto& stage = handle.stage;
  ptx::Mbarrier& barrier = handle.barriers.values_loaded;
  if (span.count < Tokens) {
    copy_without_tma(stage, p.v, work, span, Tokens,
                     [](uint4* shared, uint4* global) { ptx::copy_async(shared, global); });
    ptx::wait_for_copies();
    barrier.arrive();
  } else if (lane_index() == 0) {
    barrier.expect_bytes(sizeof(stage.v));
#pragma unroll
    for (int half = 0; half < stage.kHalves; ++half) {
      load_tile(Rows<ValueTile<Tokens>>{stage.v[half]}, maps.v, value_coordinates(work, span, half),
                barrier);
    }
  } else {
    barrier.arrive();
  }
}

// One warp stores a chunk's outputs.
template <typename Stage, int Tokens>
__device__ inline void store_chunk(Stage& stage, const Params& p, const Maps& maps,
                                   const Work<Tokens>& work, Span span) {
  if (span.count < Tokens) {
    copy_without_tma(stage, p.out, work, span, span.count,
                     [](uint4* shared, uint4* global) { *global = *shared; });
    ptx::Mbarrier::fence_after_reads();
  } else if (lane_index() == 0) {
#pragma unroll
    for (int half = 0; half < Stage::kHalves; ++half) {
      ptx::tma_store(&maps.out, value_coordinates(work, span, half), &stage.v[half]);
    }
  }
}

// One warp runs this. A chunk's outputs replace its values in the stage, so the stage's next values
// are loaded only after that store has read them.
template <typename Ring, int Tokens>
__device__ inline void load_values_and_store_outputs(Ring& ring, const Params& p, const Maps& maps,
                                                     const Work<Tokens>& work) {
  // KDA's chunks are short, so waiting for each store in turn would stall the scan.
  constexpr int kPending = Ring::Stage::kPerChannel ? 2 : 0;
  const int chunks = work.range.chunks();
#pragma unroll 1
  for (int chunk = kPending - Ring::kStages; chunk < chunks; ++chunk) {
    if (chunk >= 0) {
      const auto handle = ring[chunk];
      handle.wait(&StageBarriers::scanned);
      ptx::fence_async_proxy();  // done here on behalf of the scanners, which are the critical path
      if (Ring::Stage::kOutputs) store_chunk(handle.stage, p, maps, work, work.range[chunk]);
      ptx::wait_for_tma_stores<kPending>();
      __syncwarp();
    }
    if (const int next = chunk - kPending + Ring::kStages; next < chunks) {
      load_values(ring[next], p, maps, work, work.range[next]);
    }
    __syncwarp();
  }
  ptx::wait_for_tma_stores<0>();
}

// One warp runs this when the norm is fused. The preparers then store the outputs.
template <typename Ring, int Tokens>
__device__ inline void load_values_for_norm(Ring& ring, const Params& p, const Maps& maps,
                                            const Work<Tokens>& work) {
#pragma unroll 1
  for (int chunk = 0; chunk < work.range.chunks(); ++chunk) {
    const auto handle = ring[chunk];
    ring.norm.emptied(chunk).wait(handle.phase - 1);
    ptx::Mbarrier::fence_after_reads();
    load_values(handle, p, maps, work, work.range[chunk]);
    __syncwarp();
  }
}

}  // namespace ebbtide::delta::chunk
