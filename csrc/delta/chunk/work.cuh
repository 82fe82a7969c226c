// What a CTA of the chunked kernel works on, and the tensors as TMA sees them.
#pragma once

#include <cuda.h>

#include "delta/chunk/geometry.h"
#include "delta/sequence.cuh"

namespace ebbtide::delta::chunk {

// Their axes are bytes, token, member and key head.
struct Maps {
  CUtensorMap q, k, v, g, out;

  __device__ void prefetch(bool with_g) const {
    ptx::prefetch_tensor_map(&q), ptx::prefetch_tensor_map(&k), ptx::prefetch_tensor_map(&v);
    ptx::prefetch_tensor_map(&out);
    if (with_g) ptx::prefetch_tensor_map(&g);
  }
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
