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
constexpr int kLeastSpan = 512;    // tokens
constexpr int kShortBatch = 4096;  // tokens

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
  int cta_blocks, most_cta_blocks;
  int parts;  // CTAs of the scan to a group
  // A long sequence is cut into segments at the batch's tokens span, 2 span ... cuts * span.
  int span, cuts;
  bool has_helpers;  // Each CTA of the scan has an SM to itself, and more warps. See helpers.cuh.

  constexpr Plan with_warp_blocks(int count) const {
    Plan plan = *this;
    plan.warp_blocks = count;
    plan.cta_blocks = std::min(kWarps * count, most_cta_blocks);
    plan.parts = ceil_div(group_blocks, plan.cta_blocks);
    return plan;
  }

  // Chunks are numbered without a prefix sum, so some numbers between sequences go unused.
  EBBTIDE_HOST_DEVICE constexpr int first_chunk(int sequence, int first_token) const {
    return first_token / kChunkTokens + spare_chunks * sequence;
  }

  EBBTIDE_HOST_DEVICE constexpr bool is_cut(int length) const { return length - span > span; }
};

constexpr Plan plan_for(const Sizes& sizes, int sequences, int tokens, bool has_checkpoints,
                        bool is_bf16, const Device& device) {
  Plan plan{};
  const int head_blocks = sizes.dim / kBlockRows, multiprocessors = device.multiprocessors;
  plan.width = sizes.dstate <= 64 ? 64 : sizes.dstate <= 128 ? 128 : 256;
  plan.spare_chunks = has_checkpoints ? 2 : 1;
  plan.group_blocks = sizes.group_heads * head_blocks;
  plan.most_cta_blocks = (kScanHeads - 1) * head_blocks + 1;
  // Cuts for this many CTAs to an SM, and gives about how many will have work.
  const auto shape = [&](int warp_blocks, int to_an_sm) {
    plan = plan.with_warp_blocks(warp_blocks);
    const int64_t ctas = int64_t{sizes.groups} * plan.parts;
    const int segments = std::clamp<int64_t>(to_an_sm * multiprocessors / ctas, 1, kMaxSegments);
    plan.span = std::max(ceil_div(tokens, segments * kChunkTokens) * kChunkTokens, kLeastSpan);
    plan.cuts = plan.is_cut(tokens) ? (tokens - 1) / plan.span : 0;
    return ctas * std::max(sequences, plan.cuts + 1);
  };
  const bool is_narrow_bf16 = is_bf16 && plan.width <= kWidestPaired;
  const bool may_help = is_narrow_bf16 && device.warpgroup_mma;
  // One pass with helpers beats two, if it fills two thirds of the SMs or the batch is short.
  if (const int64_t ctas = shape(1, 1); may_help && plan.cuts == 0 && ctas <= multiprocessors) {
    plan.has_helpers = 3 * ctas >= 2 * multiprocessors || tokens <= kShortBatch;
    if (plan.has_helpers) return plan;
  }
  // Two blocks to a warp halve the reads of B and C, if there is work enough to fill the GPU so.
  if (is_narrow_bf16 && plan.most_cta_blocks >= 2 * kWarps && shape(2, 2) > multiprocessors)
    return plan;
  plan.has_helpers = shape(1, 2) <= multiprocessors && may_help;
  return plan;
}

}  // namespace ebbtide::mamba::prefill
