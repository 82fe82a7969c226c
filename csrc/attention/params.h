// The arguments of the attention kernels.
#pragma once

#include <vector_types.h>

#include "attention/geometry.h"
#include "common/view.h"

namespace ebbtide::attention {

// How the prefill kernel finds its work.
enum class Planning {
  kQueue,     // from a queue that a kernel of its own has planned
  kOneUnit,   // Each CTA has at most one unit, and looks for it.
  kAsDecode,  // from a StepSchedule, as the decode kernel does
};

struct Params {
  View<2> q, out, lse;  // token, head
  View<3> k, v;         // page, slot, KV head
  View<2> block_table;
  View<1> seq_lens, cu_seqlens;
  View<1> q_scale, k_scale, v_scale;  // by KV head
  View<1> sinks;                      // by head
  int sequences, tokens, kv_heads, head_size, pages, max_keys;
  FastDivmod group, page_size;
  // Steps: the hands of a sequence's KV head, the CTAs that take neighbouring hands together, the
  // number of such groups, and a sequence's hands for each CTA.
  FastDivmod hands_per_head, cta_group, cta_groups, hands_per_cta;
  int max_decode_tokens;  // longer sequences are left to the prefill kernel
  Window window;
  float scale, softcap;
  bool split_keys;
  int step_rows;        // in a unit
  FastDivmod lap_rows;  // in a unit of each of a KV head's hands
  Deal deal;
  bool weighs_units;  // to choose between the deal and stream-K
  Planning planning;
  int unit_rows;  // in the prefill kernel, unless its planning is kAsDecode

  bool may_be_long() const { return weighs_units || deal.ways.value > 1; }

  // Whether the decode kernel has some of the sequences, and so is launched before the prefill one.
  EBBTIDE_HOST_DEVICE bool follows_decode() const {
    return max_decode_tokens > 0 && planning != Planning::kAsDecode;
  }
};

// A tile of one sequence's query rows.
struct Rows {
  int sequence, kv_head;
  // The sequence's first new token: its index in q, and its position among the keys.
  int first_token, first_position;
  int keys;
  int first, count;
};

// A work item: some or all of a unit's key tiles.
struct Work {
  Rows rows;
  Range keys;     // the keys that any of the rows sees
  int first_key;  // where the first tile starts
  int tiles;
  Part part;
  float logit_scale, value_scale;  // logits are in log2 units
};

// Split-KV partial results. For each row, they hold the sum of exp2(logit - reference) and the
// values weighted by those terms. The reference stands in for online softmax's running maximum.
struct Partials {
  Work* works;    // one for each slot, in any order; an unused one has part.is_whole()
  float2* stats;  // [slot][row]: the reference and the sum
  float* values;  // [slot][row][head size]
  int rows;

  template <int D>
  EBBTIDE_HOST_DEVICE float4& columns(int slot, int row, int first) const {
    return *reinterpret_cast<float4*>(values + (slot * rows + row) * D + first);
  }
};

// What the combine kernel merges: the partial results of each kernel that may split keys.
struct SplitResults {
  Partials of_kernel[2];
  int kernels;
};

// The prefill work queue, longest first. An entry stands for one work item for each KV head.
struct Queue {
  struct Counts {
    int items;
    unsigned taken;  // beyond each CTA's first
  };

  Counts* counts;
  Work* entries;  // for KV head 0
  // `entries` has room for this many units, and for the extra parts of those that are split.
  int max_units;
};

}  // namespace ebbtide::attention
