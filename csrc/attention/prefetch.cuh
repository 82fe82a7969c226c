// Brings a kernel's small inputs to L2 while it starts. It reads them in a chain, in which each
// miss would cost a trip to DRAM. A prefetch is safe while the previous kernel is still writing.
#pragma once

#include "attention/cache_maps.h"
#include "common/wgmma.cuh"

namespace ebbtide::attention {

// Each thread of the grid's first consumers takes at most one line or row of each input.
__device__ inline void prefetch_inputs(const Params& p, const CacheMaps& maps) {
  constexpr int kLine = 128, kLineIndices = kLine / sizeof(int32_t);
  const uint32_t own = threadIdx.x - wgmma::kThreads;
  if (own >= wgmma::kThreads) return;
  const uint32_t line = own * gridDim.x + blockIdx.x;
  if (line * kLineIndices < p.sequences) ptx::prefetch_l2(p.seq_lens.at(line * kLineIndices));
  if (line * kLineIndices <= p.sequences && p.cu_seqlens) {
    ptx::prefetch_l2(p.cu_seqlens.at(line * kLineIndices));
  }
  if (own == 0 && maps.box_keys)
    ptx::prefetch_tensor_map(&maps.k), ptx::prefetch_tensor_map(&maps.v);
  if (line == 0) {
    for (const View<1>* scales : {&p.q_scale, &p.k_scale, &p.v_scale}) {
      if (*scales) ptx::prefetch_l2(scales->data);
    }
  }
  const uint32_t column = line / p.sequences * kLineIndices;
  if (int64_t{column} * p.page_size.value < p.max_keys) {
    ptx::prefetch_l2(p.block_table.at(line % p.sequences, column));
  }
  if (const uint32_t heads = p.kv_heads * p.group.value; line < p.tokens * heads) {
    const int bytes = p.q.dtype == DType::kFloat8 ? p.head_size : 2 * p.head_size;
    const char* query = p.q.at(line / heads, line % heads);
    for (int byte = 0; byte < bytes; byte += kLine) ptx::prefetch_l2(query + byte);
  }
}

}  // namespace ebbtide::attention
