// The delta rule, token by token, for sequences of any length.
//
// Grid: (parts of a key head's value heads, key heads, sequences). Each warp keeps a tile in
// registers from the first token to the last, while the CTA stages the tokens through shared memory
// in chunks.
#pragma once

#include "common/launch.cuh"
#include "delta/common_case.h"
#include "delta/sequence.cuh"
#include "delta/staging.cuh"

namespace ebbtide::delta {

template <typename Tile>
struct RecurrentShared {
  typename Tile::Keys keys[kStagedTokens];
  typename Tile::Gates gates[kStagedTokens];
  float v[kStagedTokens][kMaxHeadDim];
  char* destination[kStagedTokens];  // of this head's state after each token, or null
};

// One warp stages one token's q, k and the CTA's columns of v.
template <typename Tile>
__device__ inline void stage_token(typename Tile::Keys& keys, float* staged_v, const Params& p,
                                   int token, int key_head, int member, int first_column,
                                   int columns) {
  constexpr int kKeyLoads = ceil_div(Tile::kKeyDim, kWarpSize);
  constexpr int kValueLoads = kMaxHeadDim / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  const DType dtype = p.q.dtype;

  Scalar q[kKeyLoads], k[kKeyLoads], v[kValueLoads];
#pragma unroll
  for (int i = 0; i < kKeyLoads; ++i) {
    if (const int channel = i * kWarpSize + lane; channel < Tile::kKeyDim) {
      q[i].fetch(p.q.at(token, key_head, channel), dtype);
      k[i].fetch(p.k.at(token, key_head, channel), dtype);
    }
  }
#pragma unroll
  for (int i = 0; i < kValueLoads; ++i) {
    const int column = i * kWarpSize + lane;
    if (column < columns) v[i].fetch(p.v.at(token, key_head, member, first_column + column), dtype);
  }

  KeySums sums;
#pragma unroll
  for (int i = 0; i < kKeyLoads; ++i) {
    const float q_value = q[i].value(dtype), k_value = k[i].value(dtype);
    sums.add(q_value, k_value);
    if (const int channel = i * kWarpSize + lane; channel < Tile::kKeyDim) {
      keys.qk[Tile::position_of(channel)] = q_value;
      keys.qk[Tile::kKeyDim + Tile::position_of(channel)] = k_value;
    }
  }
#pragma unroll
  for (int i = 0; i < kValueLoads; ++i) {
    if (i * kWarpSize + lane < columns) staged_v[i * kWarpSize + lane] = v[i].value(dtype);
  }
  sums.stage(keys, p);
}

__device__ inline char* head_destination(const Params& p, const Scratch& scratch,
                                         const Sequence& sequence, int t, int head) {
  if (p.store == Store::kScratch) {
    const int row = scratch.rows ? load_index(scratch.rows.at(sequence.index)) : sequence.index;
    return row >= 0 && row < scratch.row_count ? scratch.states.at(row, t, head) : nullptr;
  }
  char* slot = pool_destination(p, sequence, t);
  return slot ? slot + head * p.state.stride[1] : nullptr;
}

// A token's inputs don't depend on the slot, so they can travel while it is read. The warps that
// will stage them each ask for their own, a sector or so to a lane.
template <typename Tile>
__device__ inline void prefetch_vectors(const Params& p, int token, int key_head, int member,
                                        int first_column) {
  const int lane = threadIdx.x % kWarpSize, channel = lane % 8 * Tile::kKeyDim / 8;
  ptx::prefetch_l2(lane < 8    ? p.q.at(token, key_head, channel)
                   : lane < 16 ? p.k.at(token, key_head, channel)
                               : p.v.at(token, key_head, member, first_column));
}

__device__ inline void prefetch_gates(const Params& p, int token, int key_head, int member) {
  const int lane = threadIdx.x % kWarpSize, head = key_head * p.group + member;
  const char* address = p.gates.g.at(token, key_head, member);
  if (lane == 1) address = p.gates.beta.at(token, key_head, member);
  if (lane == 2 && p.gates.a_log) address = p.gates.a_log.at(head);
  if (lane == 3 && p.gates.dt_bias) address = p.gates.dt_bias.at(head);
  ptx::prefetch_l2(address);
}

template <typename Tile, bool Pinned>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize, Pinned&& Tile::kGateChannels == 1 ? 3 : 2)
    recurrent_kernel(Params p, const Scratch scratch, const int passes) {
  if constexpr (Pinned) pin_common_case(p);
  __shared__ RecurrentShared<Tile> shared;
  const int warp = warp_index(), warps = blockDim.x / kWarpSize;
  const int pass_columns = warps * Tile::kColumns, columns = passes * pass_columns;
  const int group_column = blockIdx.x * columns;  // value_dim is a power of two
  const int member = group_column >> (31 - __clz(p.value_dim));
  const int first_column = group_column & (p.value_dim - 1);
  const int key_head = blockIdx.y, head = key_head * p.group + member;

  if (!p.routing.cu_seqlens) {
    const int token = blockIdx.z * p.routing.uniform_length;
    if (warp == 0) prefetch_vectors<Tile>(p, token, key_head, member, first_column);
    if (warp == warps - 1) prefetch_gates(p, token, key_head, member);
  }
  const Sequence sequence = load_sequence(p.routing, blockIdx.z);
  if (sequence.length == 0) return;
  if (sequence.start_slot == kNoSlot || sequence.length > p.routing.max_length) {
    return fill_skipped(p, sequence, key_head, member, first_column, columns);
  }

  // The first tile travels to L2 while the first chunk is staged. Loads into registers would share
  // a scoreboard with the inputs', and hold those up.
  const char* source = p.state.at(sequence.start_slot, head) + first_column * Tile::kColumnBytes;
  const char* first_tile = source + warp * Tile::kColumns * Tile::kColumnBytes;
  Tile::prefetch(first_tile);
  Tile tile;

  for (int begin = 0; begin < sequence.length; begin += kStagedTokens) {
    const int count = min(kStagedTokens, sequence.length - begin);
    const int first_token = sequence.first_token + begin;

    // Stage the chunk. The first warps take q, k and v, the last ones the gates, and the middle one
    // the destinations.
    if (begin > 0) __syncthreads();
    const int from_last = blockDim.x - 1 - threadIdx.x;
#pragma unroll 1
    for (int i = from_last; i < count * Tile::kGateChannels; i += blockDim.x) {
      const int t = i / Tile::kGateChannels, channel = i % Tile::kGateChannels;
      GateChannel<Tile> gate;
      gate.fetch(p, first_token + t, key_head, member, channel);
      gate.stage(shared.gates[t], p.gates, channel);
    }
    if (const unsigned t = threadIdx.x - warps / 2 * kWarpSize; t < count) {
      shared.destination[t] = head_destination(p, scratch, sequence, begin + t, head);
    }
#pragma unroll 1
    for (int t = warp; t < count; t += warps) {
      stage_token<Tile>(shared.keys[t], shared.v[t], p, first_token + t, key_head, member,
                        first_column, columns);
    }
    if (begin == 0) tile.fetch(first_tile);
    __syncthreads();

    // Run it over each of the warp's tiles. With more than one, it is the only chunk.
#pragma unroll 1
    for (int column = warp * Tile::kColumns;;) {
      const int next = column + pass_columns;
      if (begin == 0) tile.widen_fetched();
      if (next < columns) Tile::prefetch(source + next * Tile::kColumnBytes);
      char* out =
          p.out.at(first_token, key_head, member, first_column + column + Tile::reported_column());
      const int offset = (first_column + column) * Tile::kColumnBytes;
#pragma unroll 1
      for (int t = 0; t < count; ++t, out += p.out.stride[0]) {
        const float output = tile.step(shared.keys[t], shared.gates[t], shared.v[t] + column);
        if (char* destination = shared.destination[t]) tile.store(destination + offset);
        if (Tile::reports()) store_float(out, p.q.dtype, output);
      }
      if (next >= columns) break;
      column = next;
      tile.fetch(source + column * Tile::kColumnBytes);
    }
  }
}

template <typename Tile, bool Pinned>
cudaError_t launch_recurrent(const Params& p, const Scratch& scratch, RecurrentPlan plan,
                             cudaStream_t stream) {
  const int columns = plan.warps * plan.passes * Tile::kColumns;
  const dim3 grid(p.group * p.value_dim / columns, p.key_heads, p.routing.sequences);
  return launch(recurrent_kernel<Tile, Pinned>, grid, plan.warps * kWarpSize, 1, stream, p, scratch,
                plan.passes);
}

}  // namespace ebbtide::delta
