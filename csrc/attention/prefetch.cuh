// Brings a kernel's small inputs to L2 while it starts. It reads them in a chain, in which each
// miss would cost a trip to DRAM. A prefetch is safe while the previous kernel is still writing.
#pragma once

#include "attention/cache_maps.h"
#include "attention/schedule.cuh"
#include "common/wgmma.cuh"

namespace ebbtide::attention {

// Each thread of each CTA's last warpgroup takes at most one line or row of each input.
__device__ inline void prefetch_inputs(const Params& p, const CacheMaps& maps) {
  constexpr int kLine = 128, kLineIndices = kLine / sizeof(int32_t);
  const uint32_t own = blockDim.x - 1 - threadIdx.x;
  if (own >= wgmma::kThreads) return;
  const uint32_t line = own * gridDim.x + blockIdx.x;
  if (line * kLineIndices < p.sequences) ptx::prefetch_l2(p.seq_lens.at(line * kLineIndices));
  if (line * kLineIndices <= p.sequences && p.cu_seqlens) {
    ptx::prefetch_l2(p.cu_seqlens.at(line * kLineIndices));
  }
  if (maps.box_keys) {
    if (own == 0) ptx::prefetch_tensor_map(&maps.k), ptx::prefetch_tensor_map(&maps.v);
    if (own == kWarpSize && has_tail_boxes(p.head_size)) {
      ptx::prefetch_tensor_map(&maps.k_tail), ptx::prefetch_tensor_map(&maps.v_tail);
    }
  }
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

// A model's other layers have pushed a shared queue out of L2 since it was last read.
__device__ inline void prefetch_first_entry(const Params& p, const Queue& queue) {
  ptx::prefetch_l2(queue.counts);
  ptx::prefetch_l2(queue.entries + min(blockIdx.x / p.kv_heads, queue.max_units - 1));
}

// One warp starts the first 128 keys on their way from DRAM, on the guess that the units are dealt
// whole. That needs no lengths. A wrong guess, or a table that is still being written, wastes only
// bandwidth that was idle.
template <typename KeyTile>
__device__ void prefetch_first_keys(const Params& p, const CacheMaps& maps) {
  const int hand = p.cta_group.quotient(blockIdx.x), lane = threadIdx.x % kWarpSize;
  const int key = lane / KeyTile::kBlocks * maps.box_keys;
  const bool starts_at_0 = p.deal.ways.value == 1 && p.window.left == kUnbounded;
  if (!maps.box_keys || !starts_at_0 || hand >= p.deal.turns) return;
  if (key >= min(128, p.max_keys)) return;
  const uint32_t page = ptx::load_past_l1(
      p.block_table.at(p.hands_per_cta.quotient(hand), p.page_size.quotient(key)));
  const int kv_head = Hand(p, p.hands_per_cta.remainder(hand)).kv_head;
  const int4 box{lane % KeyTile::kBlocks * KeyTile::kBlockWidth, p.page_size.remainder(key),
                 kv_head, static_cast<int>(min(page, static_cast<uint32_t>(p.pages)))};
  ptx::tma_prefetch(&maps.k, box), ptx::tma_prefetch(&maps.v, box);
}

}  // namespace ebbtide::attention
