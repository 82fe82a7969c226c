// Reads a sequence's tokens and state slots from device memory. No value found there can lead an
// access outside its tensor.
#pragma once

#include "common/numeric.cuh"
#include "common/step.h"

namespace ebbtide {

constexpr int kNoSlot = -1;

struct Sequence {
  int index;
  int first_token;
  int length;
  int start_column;  // column of the slot table that holds the initial state
  int first_slot;    // column 0, which owns the conv state
  int start_slot;
};

__device__ inline bool is_slot(const Routing& routing, int slot) {
  return slot >= 0 && slot < routing.pool_slots && slot != routing.null_slot;
}

__device__ inline int slot_at(const Routing& routing, int sequence, int column) {
  const int slot = routing.slots ? load_index(routing.slots.at(sequence, column)) : sequence;
  return is_slot(routing, slot) ? slot : kNoSlot;
}

__device__ inline Sequence load_sequence(const Routing& routing, int index) {
  // These loads are independent, and the one of column 0 brings the row's other slots into L1.
  int begin = index * routing.uniform_length, end = begin + routing.uniform_length, accepted = 1;
  if (routing.cu_seqlens) {
    begin = load_index(routing.cu_seqlens.at(index));
    end = load_index(routing.cu_seqlens.at(index + 1));
  }
  if (routing.num_accepted) accepted = load_index(routing.num_accepted.at(index));
  const int first_slot = slot_at(routing, index, 0);

  begin = min(max(begin, 0), routing.tokens);
  end = min(max(end, begin), routing.tokens);
  const int column = min(max(accepted, 1), routing.slot_columns) - 1;
  const int start_slot = column == 0 ? first_slot : slot_at(routing, index, column);
  return {index, begin, end - begin, column, first_slot, start_slot};
}

__device__ inline bool has_initial_state(const Prompts& prompts, const Sequence& sequence) {
  return !prompts.has_initial_state || *prompts.has_initial_state.at(sequence.index);
}

struct Checkpoint {
  int offset;  // 0 where there is none
  int slot;
};

__device__ inline Checkpoint checkpoint_of(const Routing& routing, const Prompts& prompts,
                                           const Sequence& sequence) {
  if (!prompts.checkpoint_offsets) return {};
  const int offset = load_index(prompts.checkpoint_offsets.at(sequence.index));
  const int slot = load_index(prompts.checkpoint_slots.at(sequence.index));
  const bool wanted = offset > 0 && offset <= sequence.length && is_slot(routing, slot);
  return {wanted ? offset : 0, slot};
}

// Binary search for the last sequence for which starts_by(index, first token) holds. It gives the
// first sequence if there is none.
template <typename StartsBy>
__device__ inline Sequence find_sequence(const Routing& routing, StartsBy starts_by) {
  int low = 0;
  for (int high = routing.sequences; high - low > 1;) {
    const int middle = (low + high) / 2;
    const int begin = routing.cu_seqlens ? load_index(routing.cu_seqlens.at(middle))
                                         : middle * routing.uniform_length;
    starts_by(middle, min(max(begin, 0), routing.tokens)) ? low = middle : high = middle;
  }
  return load_sequence(routing, low);
}

// For kernels that divide each sequence among CTAs, in tiles of `Tokens` tokens. Sequence n's tiles
// are numbered from first_token / Tokens + n, which needs no prefix sum and leaves at most one
// number unused before the next sequence's.
struct TokenTile {
  Sequence sequence;
  // The tile's first token within the sequence. For an unused number, it is at least the length.
  int offset;
};

template <int Tokens>
inline int64_t count_token_tiles(const Routing& routing) {
  return routing.tokens / Tokens + routing.sequences;
}

// If cu_seqlens ever decreases, some tiles may not be found, but none is found twice.
template <int Tokens>
__device__ inline TokenTile find_token_tile(const Routing& routing, int number) {
  const Sequence sequence = find_sequence(
      routing, [&](int index, int begin) { return begin / Tokens + index <= number; });
  const int tile = number - (sequence.first_token / Tokens + sequence.index);
  return {sequence, tile < 0 ? sequence.length : tile * Tokens};
}

}  // namespace ebbtide
