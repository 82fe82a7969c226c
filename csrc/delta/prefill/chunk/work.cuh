// What a CTA of the chunked kernel works on, and its TMA tensor maps.
#pragma once

#include <cuda.h>

#include "delta/prefill/chunk/geometry.h"
#include "delta/sequence.cuh"

namespace ebbtide::delta::chunk {

// Each map's axes are bytes, token, member and key head.
struct Maps {
  CUtensorMap q, k, v, g, out;

  __device__ void prefetch(bool with_g) const {
    ptx::prefetch_tensor_map(&q), ptx::prefetch_tensor_map(&k), ptx::prefetch_tensor_map(&v);
    ptx::prefetch_tensor_map(&out);
    if (with_g) ptx::prefetch_tensor_map(&g);
  }
};

// Finds the long prompt, if any, whose first kLongPrompt tokens include token `number` *
// kLongPrompt. Every long prompt has exactly one such number. Any other number gets an empty
// sequence.
__device__ inline Sequence find_long_prompt(const Routing& routing, int number) {
  const int token = number * kLongPrompt;
  Sequence sequence = find_sequence(routing, [&](int, int begin) { return begin <= token; });
  const unsigned offset = token - sequence.first_token;
  if (offset >= kLongPrompt || sequence.length < kLongPrompt) sequence.length = 0;
  return sequence;
}

template <int Tokens>
struct Work {
  ChunkRange<Tokens> range;
  int key_head;
  int member;
  int head;
  int first_half;
};

}  // namespace ebbtide::delta::chunk
