// Arguments of the delta-rule kernels. docs/reference/ops.md gives their meaning.
#pragma once

#include "common/step.h"

namespace ebbtide::delta {

struct Gates {
  View<4> g;        // [token, key head, member, channel]
  View<3> beta;     // [token, key head, member]
  View<1> a_log;    // [value head]; without it, g and beta are precomputed
  View<2> dt_bias;  // [value head, channel]
  float lower_bound;
  float beta_scale;
  bool bounded;
  bool per_channel;
};

enum class Store : int { kInPlace, kSlotPerToken, kScratch, kNowhere };

// Value head h is member h % group of key head h / group.
struct Params {
  Routing routing;
  int key_heads;
  int group;
  int key_dim;
  int value_dim;
  Store store;
  View<2> state;  // [slot, value head], each a dense [value_dim, key_dim] matrix
  View<3> q, k;   // [token, key head, channel]
  View<4> v;      // [token, key head, member, column]
  float scale;
  bool l2_norm;
  Gates gates;
  View<4> out;  // as v
};

inline int64_t conv_channels(const Params& p) {
  return int64_t{p.key_heads} * (2 * p.key_dim + p.group * p.value_dim);
}

struct Scratch {
  View<3> states;  // [row, token, value head], laid out as the pool's
  View<1> rows;    // [sequence]; without it, sequence n uses row n
  int row_count;
  // These may be stored in place of the states: the fp32 terms of S = exp(log decay) S + update
  // key'. Each is [row, token, value head], and all but the last have dense channels.
  View<3> updates, keys, log_decays;
};

struct Prefill : Prompts {
  // If set, the chunked kernel takes the long prompts and the recurrent one takes the others.
  bool splits_by_length;
};

struct Norm {
  View<4> z;  // as v
  View<1> weight;
  const float* out_scale;  // divides an FP8 output
  float eps;
  bool sigmoid_gate;  // SiLU otherwise
};

}  // namespace ebbtide::delta
