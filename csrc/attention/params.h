// The arguments of the attention kernels.
#pragma once

#include <vector_types.h>

#include "attention/geometry.h"
#include "common/view.h"

namespace ebbtide::attention {

struct Params {
  View<2> q, out, lse;  // token, head
  View<3> k, v;         // page, slot, KV head
  View<2> block_table;
  View<1> seq_lens, cu_seqlens;
  View<1> q_scale, k_scale, v_scale;  // by KV head
  View<1> sinks;                      // by head
  int sequences, tokens, kv_heads, head_size, pages, max_keys;
  Factor group, page_size;
  Factor team, member_heads;  // decode CTAs that work side by side, and the KV heads of each
  int max_query_len;          // sizes the decode tiles
  int max_decode_tokens;      // longer sequences are left to the prefill kernel
  Window window;
  float scale, softcap;
  bool split_keys;
};

// A tile of one sequence's query rows.
struct Rows {
  int sequence, kv_head;
  int first_token, first_position;  // of the sequence's new tokens: in q, and among its keys
  int keys;
  int first, count;
};

// Some of a unit's key tiles.
struct Work {
  Rows rows;
  Range keys;     // that any of the rows sees
  int first_key;  // of the first tile
  int tiles;
  Part part;
  float logit_scale, value_scale;  // logits are in log2 units
};

// Sums of exp2(logit - reference), alone and times the values.
struct Partials {
  Work* works;    // as many as there are slots, in any order; an unused one is whole
  float2* stats;  // [slot][row]: the reference and the sum
  float* values;  // [slot][row][head size]
  int rows;

  template <int D>
  EBBTIDE_HOST_DEVICE float4& columns(int slot, int row, int first) const {
    return *reinterpret_cast<float4*>(values + (slot * rows + row) * D + first);
  }
};

// Prefill work, heaviest first. Each entry stands for one piece of work for each KV head.
struct Queue {
  struct Counts {
    int pieces, taken;
  };

  Counts* counts;
  Work* entries;  // for KV head 0
  int max_units;  // there is room for these, and for the parts of those that are split
};

}  // namespace ebbtide::attention
