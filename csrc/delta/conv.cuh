// The conv's channels, which are ordered q | k | v.
#pragma once

#include "common/conv.cuh"
#include "delta/geometry.h"
#include "delta/sequence.cuh"

namespace ebbtide::delta {

__device__ inline ConvStep conv_step(const Params& p) {
  return {p.q.dtype, p.store == Store::kSlotPerToken};
}

// `key` counts through the head's q and then its k. Unless the head is wide, key_dim is a power of
// two.
template <bool Wide>
__device__ inline ConvInput key_input(const Params& p, int key_dim, const Sequence& sequence,
                                      int key_head, int key) {
  const bool is_k = key >= key_dim;
  const int token = sequence.first_token,
            within = Wide ? key - is_k * key_dim : key & (key_dim - 1);
  return {((is_k ? p.key_heads : 0) + key_head) * key_dim + within,
          is_k ? p.k.at(token, key_head, within) : p.q.at(token, key_head, within),
          // The unary + copies the strides. Selecting between references would put p in local
          // memory.
          is_k ? +p.k.stride[0] : +p.q.stride[0]};
}

__device__ inline ConvInput value_input(const Params& p, int key_dim, const Sequence& sequence,
                                        int key_head, int member, int column) {
  return {2 * p.key_heads * key_dim + (key_head * p.group + member) * p.value_dim + column,
          p.v.at(sequence.first_token, key_head, member, column), p.v.stride[0]};
}

}  // namespace ebbtide::delta
