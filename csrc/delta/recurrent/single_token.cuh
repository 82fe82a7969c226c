// The recurrent kernel's commonest call: one token a sequence, updated in place, with GDN's gates.
//
// Grid: (parts of a key head's value heads, key heads, sequences). The kernel lasts only two memory
// round trips. The first loads the slot and the inputs, and the inputs are staged while the second
// loads the state.
#pragma once

#include "common/launch.cuh"
#include "delta/sequence.cuh"
#include "delta/specialisation.h"
#include "delta/staging.cuh"

namespace ebbtide::delta {

template <typename Tile>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize) single_token_kernel(Params p) {
  constexpr int kColumns = kMaxWarps * Tile::kColumns;
  static_assert(Tile::kGateChannels == 1 && kSpecialisedHeadDim % kColumns == 0);
  specialise(p);
  __shared__ typename Tile::Keys keys;
  __shared__ typename Tile::Gates gates;
  __shared__ float v[kColumns];
  const int warp = warp_index(), token = blockIdx.z, key_head = blockIdx.y;
  const int member = blockIdx.x * kColumns / kSpecialisedHeadDim;
  const int first_column = blockIdx.x * kColumns % kSpecialisedHeadDim;
  const int column = first_column + warp * Tile::kColumns;

  TokenVectors<Tile> vectors;
  GateChannel<Tile> gate;
  const bool has_vectors = warp == 0, has_gate = warp == kMaxWarps - 1;
  if (has_vectors) vectors.fetch(p, token, key_head, member, first_column, kColumns);
  if (has_gate) gate.fetch(p, token, key_head, member, 0);
  const int slot = slot_at(p.routing, token, 0);
  char* out = p.out.at(token, key_head, member, column + Tile::output_column());
  if (slot == kNoSlot) {
    if (Tile::has_output()) store_float(out, p.q.dtype, 0.f);
    return;
  }

  // A warp that stages inputs prefetches its tile first, since loading it would stall the inputs.
  char* columns = p.state.at(slot, key_head * p.group + member) + column * Tile::kColumnBytes;
  Tile tile;
  if (has_vectors || has_gate) {
    Tile::prefetch(columns);
  } else {
    tile.fetch(columns);
  }
  if (has_vectors) vectors.stage(keys, v, p, kColumns);
  if (has_gate) gate.stage(gates, p.gates, 0);
  if (has_vectors || has_gate) tile.fetch(columns);
  __syncthreads();

  tile.widen_fetched();
  const float output = tile.step(keys, gates, v + warp * Tile::kColumns);
  tile.store(columns);
  if (Tile::has_output()) store_float(out, p.q.dtype, output);
}

inline bool is_single_token(const Params& p) {
  return p.routing.uniform_length == 1 && p.store == Store::kInPlace && p.out.dtype == p.q.dtype;
}

template <typename Tile>
cudaError_t launch_single_token(const Params& p, cudaStream_t stream) {
  const dim3 grid(p.group * kSpecialisedHeadDim / (kMaxWarps * Tile::kColumns), p.key_heads,
                  p.routing.sequences);
  return launch(single_token_kernel<Tile>, {grid, kMaxWarps * kWarpSize}, stream, p);
}

}  // namespace ebbtide::delta
