// A long sequence with few heads is split into segments, which run in parallel.
//
// A segment maps any state S to S M + L. L is its result from a zero state, and the transition M is
// its result from the identity with zero values. A first launch finds each M and L, link_kernel
// works out the state before every segment, and the segments then run as if they were sequences.
//
// M is accurate only to about 1e-7. Where a segment shrinks the state so far that this would show,
// the head runs unsplit.
#pragma once

#include <cuda_runtime_api.h>

#include "delta/params.h"
#include "delta/prefill/chunk/geometry.h"

namespace ebbtide::delta::chunk {

// What passes from a segment to the next, for one head.
struct SegmentBoundary {
  union {
    float transition[kHeadDim][kHeadDim];  // the earlier segment's M
    // Before the first segment only: the rows that link_kernel couldn't propagate accurately.
    bool inexact_rows[kHeadDim];
  };
  // The earlier segment's L, which link_kernel replaces with the state at this boundary.
  float state[kHeadDim][kHeadDim];
};

struct Segments {
  int count;  // segments in each sequence
  int heads;
  SegmentBoundary* boundaries;  // [sequence, head, segment], if there are several segments

  EBBTIDE_HOST_DEVICE SegmentBoundary* of(int sequence, int head) const {
    return boundaries + (int64_t{sequence} * heads + head) * count;
  }
};

// Chooses the number of segments. The caller allocates their boundaries.
inline Segments segments_of(const Params& p, const Device& device) {
  const int heads = p.key_heads * p.group, sequences = p.routing.sequences;
  if (p.gates.per_channel) return {1, heads};
  return {segments_for(long{sequences} * heads, p.routing.tokens / sequences, device), heads};
}

cudaError_t run_link(const Params& p, const Prefill& prefill, const Segments& segments,
                     cudaStream_t stream);

}  // namespace ebbtide::delta::chunk
