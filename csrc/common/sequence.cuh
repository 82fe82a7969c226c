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

}  // namespace ebbtide
