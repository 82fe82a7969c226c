// Where a sequence's states are stored, and the output of a sequence that is skipped.
#pragma once

#include "common/sequence.cuh"
#include "delta/params.h"
#include "state_log/log.h"

namespace ebbtide::delta {

// The pool slot that takes the state after token `t`, or null.
__device__ inline char* pool_destination(const Params& p, const Sequence& sequence, int t) {
  int slot = kNoSlot;
  if (p.store == Store::kSlotPerToken) slot = slot_at(p.routing, sequence.index, t);
  if (p.store == Store::kInPlace && t == sequence.length - 1) slot = sequence.start_slot;
  return slot == kNoSlot ? nullptr : p.state.at(slot);
}

// Whether a deferred step's sequence is padding or too long. A whole cluster gets the same answer.
__device__ inline bool is_skipped(const Params& p, const Sequence& sequence, int row) {
  return sequence.first_slot == kNoSlot || row == log::kNoRow ||
         sequence.length > p.routing.max_length;
}

// Output of a sequence that is not run: zeros for padding, NaN for one that is too long.
__device__ inline void fill_skipped(const Params& p, const Sequence& sequence, int key_head,
                                    int member, int first_column, int columns) {
  const float value = sequence.length > p.routing.max_length ? not_a_number() : 0.f;
#pragma unroll 1
  for (int column = threadIdx.x; column < columns; column += blockDim.x) {
#pragma unroll 1
    for (int t = 0; t < sequence.length; ++t) {
      char* out = p.out.at(sequence.first_token + t, key_head, member, first_column + column);
      store_outputs(out, 0, p.out.dtype, {value});
    }
  }
}

}  // namespace ebbtide::delta
