// What a CTA of the chunked kernel works on, and the tensors as TMA sees them.
#pragma once

#include <cuda.h>

#include "delta/chunk/geometry.h"
#include "delta/sequence.cuh"

namespace ebbtide::delta::chunk {

// Their axes are bytes, token, member and key head.
struct Maps {
  CUtensorMap q, k, v, g, out;
};

template <int Tokens>
struct Work {
  Walk<Tokens> walk;
  int key_head;
  int member;
  int head;
  int first_half;
};

}  // namespace ebbtide::delta::chunk
