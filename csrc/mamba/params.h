// Arguments of the Mamba-2 kernels. docs/reference/ops.md gives their meaning.
//
// Head h reads B and C of group h / group_heads. Its state is a dense [dim, dstate] matrix.
#pragma once

#include "common/step.h"

namespace ebbtide::mamba {

struct Sizes {
  int groups;
  int group_heads;
  int dim;
  int dstate;
};

// Divides by multiplying with a reciprocal. The dividend and the divisor must be below 2^16.
struct Divisor {
  uint64_t reciprocal;

  static constexpr Divisor of(int divisor) { return {((uint64_t{1} << 32) - 1) / divisor + 1}; }
  EBBTIDE_HOST_DEVICE constexpr int divide(unsigned number) const {
    return number * reciprocal >> 32;
  }
};

// States, with a scale for each row if they are int16.
struct Pool {
  View<3> states;  // [slot, token, head]; only a buffer of snapshots has a token axis
  View<4> scales;  // [slot, token, head, row]
  int slots;
};

// Indices are int32 or int64. Those that were left out count as int32.
template <int Rank>
struct Indices : View<Rank> {
  Indices(View<Rank> view = {.dtype = DType::kInt32}) : View<Rank>(view) {}
};

// Which tokens and which states belong to each sequence.
struct UpdateRouting {
  Indices<1> cu_seqlens;     // without it, every sequence has `tokens` tokens
  Indices<2> sources;        // [sequence, column]; without it, sequence n reads slot n
  Indices<1> num_accepted;   // picks the column
  Indices<2> destinations;   // [sequence, token]; without it, the source takes the last state
  Indices<1> snapshot_rows;  // [sequence]; without it, the row is the source's slot
  Indices<2> parents;        // [sequence, token]
  int sequences;
  int tokens;
  int max_length;  // a longer sequence is refused
  int source_columns;
  int pad_slot;
  bool updates_pool;
  bool slot_per_token;
};

// The arguments of selective_state_update. Ragged inputs have stride 0 along the sequence.
struct Update {
  UpdateRouting routing;
  Sizes sizes;
  Divisor group_heads;
  Pool pool, snapshots;
  View<4> x, dt, z, out;  // [sequence, token, head, row]
  View<4> b, c;           // [sequence, token, group, channel]
  View<3> a;              // [head, row, channel]
  View<2> d, dt_bias;     // [head, row]
  bool softplus;
  Rounding rounding;
};

// The arguments of the deferred step. The conv's channels are ordered x | B | C.
struct Step {
  Routing routing;
  Sizes sizes;
  Divisor dim;
  View<2> state;          // [slot, head]
  View<3> x, out;         // [token, head, row]
  View<3> b, c;           // [token, group, channel]
  View<2> dt;             // [token, head]
  View<1> a, d, dt_bias;  // [head]
  bool softplus;
  bool verifying;
  Rounding rounding;
  unsigned* arrivals;  // [sequence, group], zero between launches
};

// The arguments of the prefill. Its conv has the deferred step's order of channels.
struct Prefill {
  Routing routing;
  Prompts prompts;
  Sizes sizes;
  View<3> state;       // [slot, head, row]
  View<3> x, out;      // [token, head, row]; out's rows are dense and aligned to 16 bytes
  View<3> b, c;        // [token, group, channel]
  View<2> dt;          // [token, head]
  View<2> d;           // [head, row]
  View<1> a, dt_bias;  // [head]
  float least_dt, most_dt;
  bool softplus;
  bool has_aligned_x;  // as out is
};

constexpr int kMaxPrefillRows = 1 << 24;  // keeps the count of the conv's channels within an int

EBBTIDE_HOST_DEVICE constexpr int conv_channels(const Sizes& sizes) {
  return sizes.groups * (sizes.group_heads * sizes.dim + 2 * sizes.dstate);
}

}  // namespace ebbtide::mamba
