// The delta rule, token by token, for sequences of any length.
//
// Grid: (parts of a key head's value heads, key heads, sequences). Each warp keeps a tile in
// registers from the first token to the last, while the CTA stages the tokens through shared memory
// in chunks. Only the general kernel reads `prefill`'s views.
#pragma once

#include "common/launch.cuh"
#include "delta/prefill/chunk/geometry.h"
#include "delta/sequence.cuh"
#include "delta/specialisation.h"
#include "delta/staging.cuh"

namespace ebbtide::delta {

template <typename Tile>
struct RecurrentShared {
  // Long keys get shorter chunks, which keeps this within the limit on static shared memory.
  static constexpr int kTokens = kStagedTokens / ceil_div(Tile::kKeyDim, kBlockWidth);

  typename Tile::Keys keys[kTokens];
  typename Tile::Gates gates[kTokens];
  float v[kTokens][kBlockWidth];
  char* destination[kTokens];  // where the state after each token goes, or null
};

// The sequence's row of the scratch, or -1 if it has none.
__device__ inline int scratch_row(const Scratch& scratch, const Sequence& sequence) {
  const int row = scratch.rows ? load_index(scratch.rows.at(sequence.index)) : sequence.index;
  return row >= 0 && row < scratch.row_count ? row : -1;
}

__device__ inline float& term_at(const View<3>& terms, int row, int t, int head, int channel = 0) {
  return reinterpret_cast<float*>(terms.at(row, t, head))[channel];
}

__device__ inline char* head_destination(const Params& p, const Scratch& scratch,
                                         const Sequence& sequence, int t, int head) {
  if (p.store == Store::kScratch) {
    const int row = scratch_row(scratch, sequence);
    return row >= 0 ? scratch.states.at(row, t, head) : nullptr;
  }
  char* slot = pool_destination(p, sequence, t);
  return slot ? slot + head * p.state.stride[1] : nullptr;
}

// A token's inputs don't depend on its slot, so they are prefetched while the slot is read. Each
// warp prefetches what it will stage, about one sector to a lane.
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

// A specialised kernel is compiled again for each extra: storing Scratch's terms, or an fp32
// output. The general kernel handles both at run time.
enum class Extra { kNone, kTerms, kFp32Output };

template <typename Tile, bool Specialised, Extra With>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize,
                                  Specialised&& Tile::kGateChannels == 1 ? 3 : 2)
    recurrent_kernel(Params p, const Scratch scratch, const Prefill prefill) {
  constexpr bool kWithTerms = Tile::kGateChannels == 1 && (!Specialised || With == Extra::kTerms);
  if constexpr (Specialised) specialise(p);
  if (prefill.splits_by_length) ptx::launch_dependents();
  __shared__ RecurrentShared<Tile> shared;
  const int warp = warp_index(), warps = blockDim.x / kWarpSize;
  const int columns = warps * Tile::kColumns;
  const int group_column = blockIdx.x * columns;  // a specialised value_dim is a power of two
  const int member =
      Specialised ? group_column >> (31 - __clz(p.value_dim)) : group_column / p.value_dim;
  const int first_column =
      Specialised ? group_column & (p.value_dim - 1) : group_column % p.value_dim;
  const int key_head = blockIdx.y, head = key_head * p.group + member;

  if (!p.routing.cu_seqlens) {
    const int token = blockIdx.z * p.routing.uniform_length;
    if (warp == 0) prefetch_vectors<Tile>(p, token, key_head, member, first_column);
    if (warp == warps - 1) prefetch_gates(p, token, key_head, member);
  }
  const Sequence sequence = load_sequence(p.routing, blockIdx.z);
  if (sequence.length == 0) return;
  if (prefill.splits_by_length && sequence.length >= chunk::kLongPrompt) return;
  if (sequence.start_slot == kNoSlot || sequence.length > p.routing.max_length) {
    return fill_skipped(p, sequence, key_head, member, first_column, columns);
  }

  // The tile is prefetched to L2 while the first chunk is staged. Loads into registers would share
  // a scoreboard with the inputs' loads, and stall them.
  const int column = warp * Tile::kColumns, offset = (first_column + column) * Tile::kColumnBytes;
  const char* source = p.state.at(sequence.start_slot, head) + offset;
  Tile::prefetch(source);
  Tile tile;
  const bool resumes = Specialised || has_initial_state(prefill, sequence);
  const Checkpoint checkpoint =
      Specialised ? Checkpoint{} : checkpoint_of(p.routing, prefill, sequence);
  const int terms_row = kWithTerms && scratch.updates ? scratch_row(scratch, sequence) : -1;
  const DType out_dtype = !Specialised                 ? p.out.dtype
                          : With == Extra::kFp32Output ? DType::kFloat32
                                                       : p.q.dtype;
  const bool stores_head_terms = terms_row >= 0 && first_column == 0;

  for (int begin = 0; begin < sequence.length; begin += shared.kTokens) {
    const int count = min(shared.kTokens, sequence.length - begin);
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
      if (stores_head_terms)
        term_at(scratch.log_decays, terms_row, begin + t, head) = gate.values(p.gates).log_decay;
    }
    if (const unsigned t = threadIdx.x - warps / 2 * kWarpSize; t < count) {
      shared.destination[t] = head_destination(p, scratch, sequence, begin + t, head);
    }
#pragma unroll 1
    for (int t = warp; t < count; t += warps) {
      TokenVectors<Tile> vectors;
      vectors.fetch(p, first_token + t, key_head, member, first_column, columns);
      vectors.stage(shared.keys[t], shared.v[t], p, columns);
    }
    if (begin == 0 && resumes) tile.fetch(source);
    __syncthreads();

#pragma unroll 1
    for (int i = threadIdx.x; stores_head_terms && i < count * Tile::kKeyDim; i += blockDim.x) {
      const int t = i / Tile::kKeyDim, channel = i % Tile::kKeyDim;
      const auto& keys = shared.keys[t];
      term_at(scratch.keys, terms_row, begin + t, head, channel) =
          keys.k_scale * keys.qk[Tile::kKeyDim + Tile::position_of(channel)];
    }

    if (begin == 0) tile.widen_fetched();
    const int out_column = first_column + column + Tile::output_column();
    char* out = p.out.at(first_token, key_head, member, out_column);
#pragma unroll 1
    for (int t = 0; t < count; ++t, out += p.out.stride[0]) {
      float update = 0.f;
      const float output = tile.step(shared.keys[t], shared.gates[t], shared.v[t] + column,
                                     kWithTerms ? &update : nullptr);
      if (terms_row >= 0 && Tile::has_output())
        term_at(scratch.updates, terms_row, begin + t, head, out_column) = update;
      if (char* destination = shared.destination[t]) tile.store(destination + offset);
      if (!Specialised && begin + t + 1 == checkpoint.offset) {
        tile.store(p.state.at(checkpoint.slot, head) + offset);
      }
      if (Tile::has_output()) store_float(out, out_dtype, output);
    }
  }
}

template <typename Tile, bool Specialised>
cudaError_t launch_recurrent(const Params& p, const Scratch& scratch, const Prefill& prefill,
                             int warps, cudaStream_t stream) {
  const int columns = warps * Tile::kColumns;
  const dim3 grid(p.group * p.value_dim / columns, p.key_heads, p.routing.sequences);
  auto kernel = recurrent_kernel<Tile, Specialised, Extra::kNone>;
  if constexpr (Specialised && Tile::kGateChannels == 1) {
    if (scratch.updates) kernel = recurrent_kernel<Tile, true, Extra::kTerms>;
  }
  if constexpr (Specialised) {
    if (p.out.dtype != p.q.dtype) kernel = recurrent_kernel<Tile, true, Extra::kFp32Output>;
  }
  return launch(kernel, {grid, warps * kWarpSize}, stream, p, scratch, prefill);
}

}  // namespace ebbtide::delta
