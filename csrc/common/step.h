// Arguments that the steps of all recurrent layers share.
#pragma once

#include "common/view.h"

namespace ebbtide {

constexpr int kMaxConvWidth = 4;
constexpr int kMaxTokens = 1 << 30;

// Which tokens and which state belong to each sequence.
struct Routing {
  View<1> cu_seqlens;    // without it, every sequence has `uniform_length` tokens
  View<2> slots;         // [sequence, column]; without it, sequence n uses slot n
  View<1> num_accepted;  // picks the column to start from
  int sequences;
  int tokens;
  int uniform_length;
  int max_length;  // a longer sequence is refused
  int slot_columns;
  int pool_slots;
  int null_slot;
};

// What prefill adds to the routing. Each view has an entry for every sequence, or is left out.
struct Prompts {
  View<1> has_initial_state;   // of bools; a sequence without one starts from zeros
  View<1> checkpoint_offsets;  // the tokens before its checkpoint
  View<1> checkpoint_slots;
};

// This struct must stay within 128 bytes. Past that, nvcc compiles the steps' convs to slower code.
struct Conv {
  View<3> state;   // [slot, channel, column]
  View<2> weight;  // [channel, tap]
  View<1> bias;
  int width;
};

// How a 16-bit state is rounded: stochastically with a seed, and to nearest without one.
struct Rounding {
  const uint64_t* seed;
  int rounds;  // Philox rounds
};

}  // namespace ebbtide
