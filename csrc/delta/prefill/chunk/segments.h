// A long sequence with few heads is cut into pieces, which run side by side.
//
// A piece takes any state S to S M + L, where L is what it makes of zeros, and M what it makes of
// the identity without values. A first launch finds each M and L, link() works out the state before
// every piece, and the pieces then run as if they were sequences.
//
// M is only right to about 1e-7. Where a piece shrinks the state so far that this would show, the
// head runs uncut.
#pragma once

#include <cuda_runtime_api.h>

#include "delta/params.h"
#include "delta/prefill/chunk/geometry.h"

namespace ebbtide::delta::chunk {

// What lies between a piece and the one before it, for one head.
struct Joint {
  union {
    float transition[kHeadDim][kHeadDim];  // the earlier piece's M
    bool inexact_rows[kHeadDim];  // before the first piece: those that link() couldn't carry
  };
  float state[kHeadDim][kHeadDim];  // the earlier piece's L, and after link() the state here
};

struct Pieces {
  int count;  // for each sequence
  int heads;
  Joint* joints;  // [sequence, head, piece], if there are several pieces

  EBBTIDE_HOST_DEVICE Joint* of(int sequence, int head) const {
    return joints + (int64_t{sequence} * heads + head) * count;
  }
};

// Without their joints.
inline Pieces pieces_of(const Params& p, const Device& device) {
  const int heads = p.key_heads * p.group, sequences = p.routing.sequences;
  if (p.gates.per_channel) return {1, heads};
  return {pieces_for(long{sequences} * heads, p.routing.tokens / sequences, device), heads};
}

cudaError_t link(const Params& p, const Prefill& prefill, const Pieces& pieces,
                 cudaStream_t stream);

}  // namespace ebbtide::delta::chunk
