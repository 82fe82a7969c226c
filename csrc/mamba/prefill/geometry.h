// How Mamba-2's prefill is cut into chunks, segments and CTAs. Plain C++, shared by host and
// kernel.
//
// docs/design/kernels.md has the reasons behind the choices in this file.
#pragma once

#include <algorithm>

#include "mamba/params.h"

namespace ebbtide::mamba::prefill {

constexpr int kChunkTokens = 32;
constexpr int kHistory = kMaxConvWidth - 1;
constexpr int kBlockRows = 16;  // A block is this many rows of a head's state.
constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kScanHeads = 3;       // the most that a CTA of the scan has blocks of
constexpr int kPreparedHeads = 16;  // the most that a CTA prepares
constexpr int kWidestPaired = 128;  // A warp has the registers for two blocks of this width.
constexpr int kMaxSegments = 16;
constexpr int kLeastSpan = 512;  // tokens

struct Chunk {
  int start;  // in its sequence
  int tokens;
};

// A sequence's chunks. One of them ends at the checkpoint, which is 0 where there is none.
struct Chunks {
  int length, checkpoint;

  EBBTIDE_HOST_DEVICE constexpr int before_checkpoint() const {
    return ceil_div(checkpoint, kChunkTokens);
  }

  EBBTIDE_HOST_DEVICE constexpr int count() const {
    return before_checkpoint() + ceil_div(length - checkpoint, kChunkTokens);
  }

  EBBTIDE_HOST_DEVICE constexpr Chunk operator[](int index) const {
    const int later = index - before_checkpoint();
    const int start = later < 0 ? index * kChunkTokens : checkpoint + later * kChunkTokens;
    const int left = (later < 0 ? checkpoint : length) - start;
    return {start, left < kChunkTokens ? left : kChunkTokens};
  }
};

struct Plan {
  int width;         // dstate, padded
  int spare_chunks;  // the chunks that a sequence may have beyond its tokens' share
  int group_blocks;
  int warp_blocks;
  int cta_blocks;
  int parts;  // CTAs of the scan to a group
  // A long sequence is cut into segments at the batch's tokens span, 2 span ... cuts * span.
  int span, cuts;

  // Chunks are numbered without a prefix sum, so some numbers between sequences go unused.
  EBBTIDE_HOST_DEVICE constexpr int first_chunk(int sequence, int first_token) const {
    return first_token / kChunkTokens + spare_chunks * sequence;
  }

  EBBTIDE_HOST_DEVICE constexpr bool is_cut(int length) const { return length - span > span; }
};

// Two blocks to a warp halve the reads of B and C, if there is work enough to fill the GPU so.
constexpr Plan plan_for(const Sizes& sizes, int sequences, int tokens, bool has_checkpoints,
                        bool is_bf16, int multiprocessors) {
  Plan plan{};
  const int head_blocks = sizes.dim / kBlockRows;
  plan.width = sizes.dstate <= 64 ? 64 : sizes.dstate <= 128 ? 128 : 256;
  plan.spare_chunks = has_checkpoints ? 2 : 1;
  plan.group_blocks = sizes.group_heads * head_blocks;
  const int most_blocks = (kScanHeads - 1) * head_blocks + 1;
  const auto shape = [&](int warp_blocks) {
    plan.warp_blocks = warp_blocks;
    plan.cta_blocks = std::min(kWarps * warp_blocks, most_blocks);
    plan.parts = ceil_div(plan.group_blocks, plan.cta_blocks);
    const int64_t ctas = int64_t{sizes.groups} * plan.parts;
    const int segments = std::clamp<int64_t>(2 * multiprocessors / ctas, 1, kMaxSegments);
    plan.span = std::max(ceil_div(tokens, segments * kChunkTokens) * kChunkTokens, kLeastSpan);
    plan.cuts = plan.is_cut(tokens) ? (tokens - 1) / plan.span : 0;
    return ctas * std::max(sequences, plan.cuts + 1);
  };
  const bool may_pair = is_bf16 && plan.width <= kWidestPaired && most_blocks >= 2 * kWarps;
  if (!may_pair || shape(2) <= multiprocessors) shape(1);
  return plan;
}

}  // namespace ebbtide::mamba::prefill
