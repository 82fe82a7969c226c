// How delta-rule work is cut into warps, CTAs and clusters. Plain C++, shared by host and kernel.
//
// A head's state is value_dim independent columns of key_dim values, contiguous in memory.
#pragma once

#include <algorithm>
#include <bit>
#include <numeric>

#include "common/arch.h"
#include "state_log/log.h"

namespace ebbtide::delta {

constexpr int kKeyDims[] = {16, 32, 64, 96, 128, 256};
constexpr int kValueDims[] = {16, 32, 64, 128, 192, 256};
constexpr int kMinHeadDim = 16;
constexpr int kMaxHeadDim = 256;
// The channels or columns that a warp covers in one pass, with four to each lane.
constexpr int kBlockWidth = 4 * kWarpSize;

struct HeadSizes {
  int key_dim = kBlockWidth;
  int value_dim = kBlockWidth;

  // Narrow heads have powers of two up to kBlockWidth. The others are wide, and the steps have
  // separate kernels for them.
  EBBTIDE_HOST_DEVICE constexpr bool wide() const {
    const auto is_narrow = [](int size) { return size <= kBlockWidth && (size & (size - 1)) == 0; };
    return !is_narrow(key_dim) || !is_narrow(value_dim);
  }
  EBBTIDE_HOST_DEVICE constexpr int key_blocks() const { return ceil_div(key_dim, kBlockWidth); }
  EBBTIDE_HOST_DEVICE constexpr int column_blocks() const {
    return ceil_div(value_dim, kBlockWidth);
  }
};

constexpr HeadSizes kOlmoHeads{96, 192};
constexpr HeadSizes kLargestHeads{kMaxHeadDim, kMaxHeadDim};

constexpr int kMaxWarps = 8;
// Tokens that shared memory holds: the recurrent kernel's longest chunk, and the fused step's
// limit.
constexpr int kStagedTokens = 16;
// An item is one token of one value head. A fused-step CTA with more items than this works through
// its heads in several rounds.
constexpr int kStagedItems = kStagedTokens;

// The columns that a warp holds in registers.
struct TileShape {
  int subwarps;    // the warp splits into this many lane groups, each reducing its own columns
  int depth;       // columns in each subwarp; they share the loads of q and k
  int load_bytes;  // width of a state access

  EBBTIDE_HOST_DEVICE constexpr int columns() const { return subwarps * depth; }
  EBBTIDE_HOST_DEVICE constexpr int lanes() const { return kWarpSize / subwarps; }
};

// The general kernel takes any arguments. The other two are specialised for released models'
// layout: one for small batches, which are latency-bound, and one for large ones, which are
// bandwidth-bound.
enum class Variant { kGeneral, kLatency, kThroughput };

// docs/design/kernels.md has the reasons for the choices in this file.
constexpr TileShape tile_shape(int key_dim, int state_bytes, Variant variant) {
  constexpr int kLoadBytes = 16;
  // A column of long keys takes twice the registers, so a warp holds half as many.
  const bool long_keys = key_dim > kBlockWidth;
  const int columns = variant == Variant::kLatency || long_keys ? 4 : 8;
  const int most_lanes = long_keys || (state_bytes == 4 && columns == 8) ? 16 : 8;
  const int subwarps = kWarpSize / std::gcd(most_lanes, key_dim * state_bytes / kLoadBytes);
  return {subwarps, std::max(1, columns / subwarps), kLoadBytes};
}

struct Problem {
  int sequences;
  int key_heads;
  int group;  // value heads per key head
  int key_dim;
  int value_dim;
  int state_bytes;
  bool multi_token;  // more tokens than sequences
  int max_length;

  constexpr HeadSizes sizes() const { return {key_dim, value_dim}; }
  constexpr long heads() const { return long{sequences} * key_heads * group; }
  constexpr bool small_for(const Device& device) const {
    return heads() * 4 <= device.multiprocessors * 3;
  }
};

constexpr Variant variant_for(const Problem& problem, bool specialisable, const Device& device) {
  if (!specialisable) return Variant::kGeneral;
  return problem.small_for(device) ? Variant::kLatency : Variant::kThroughput;
}

// The warps in a CTA of the recurrent kernel, which stays within one head. CTAs are large where
// that shares the staging of several tokens, or keeps a small batch within two CTAs to an SM. They
// shrink while half of the SMs would be idle.
constexpr int recurrent_warps(const Problem& problem, TileShape tile, const Device& device) {
  const int tiles_per_head = problem.value_dim / tile.columns();
  const long tiles = problem.heads() * tiles_per_head;
  const bool too_many_ctas =
      problem.small_for(device) && tiles > kMaxWarps * device.multiprocessors;
  const bool wide = problem.multi_token || too_many_ctas;
  int warps = std::gcd(wide ? kMaxWarps : kMaxWarps / 2, tiles_per_head);
  while (warps > 2 && tiles / warps * 2 <= device.multiprocessors) warps /= 2;
  return warps;
}

// Fused step: one cluster serves one key head of one sequence. Each of its CTAs takes whole value
// heads, or an equal part of one.
struct StepPlan {
  int cluster;
  int heads;      // value heads that a CTA works on
  int splits;     // CTAs that share a value head; above 1 only if heads == 1
  int columns;    // a CTA's columns in each of its heads
  int key_share;  // channels of q | k that a CTA convolves for its cluster
};

// The general kernel for wide heads pads its keys to the largest size, so that one serves them all.
constexpr TileShape step_tile_shape(const Problem& problem, Variant variant) {
  const bool padded = variant == Variant::kGeneral && problem.sizes().wide();
  return tile_shape(padded ? kMaxHeadDim : problem.key_dim, problem.state_bytes, variant);
}

constexpr bool can_cluster(const Problem& problem, TileShape tile, int cluster) {
  if (problem.group % cluster == 0) return true;
  if (cluster % problem.group != 0) return false;
  const int splits = cluster / problem.group;
  return std::has_single_bit<unsigned>(splits) &&
         problem.value_dim % (splits * tile.columns()) == 0;
}

constexpr int key_share(const Problem& problem, int cluster) {
  constexpr int kSector = 16;  // 16-bit channels in a memory sector
  return ceil_div(2 * problem.key_dim, cluster * kSector) * kSector;
}

constexpr StepPlan step_plan_with(const Problem& problem, int cluster) {
  const int splits = std::max(1, cluster / problem.group);
  return {cluster, std::max(1, problem.group / cluster), splits, problem.value_dim / splits,
          key_share(problem, cluster)};
}

constexpr long wanted_cluster(const Problem& problem, const Device& device) {
  const long clusters = long{problem.sequences} * problem.key_heads;
  const int sms = device.multiprocessors;
  const bool fp32_state = problem.state_bytes == 4;
  if (problem.small_for(device)) {
    // A small batch is spread over the SMs. For one token with an fp32 state, the exchange within a
    // cluster soon costs more than it saves.
    const long most = 2 * sms / clusters,
               enough = std::max<long>(2 * problem.group, sms / 2 / clusters);
    return fp32_state && !problem.multi_token ? std::min(most, enough) : most;
  }
  // Short-lived CTAs sweep memory in order, which DRAM serves fastest, so each takes one head. It
  // takes half a head in a large fp32 verify, which stores many states, and up to three heads in a
  // 16-bit decode, where a head is little work.
  if (fp32_state && problem.multi_token && problem.heads() >= 5 * sms) return 2 * problem.group;
  if (!fp32_state && !problem.multi_token && 2 * clusters >= 3 * sms) {
    return ceil_div(problem.group, 3);
  }
  return problem.group;
}

constexpr StepPlan step_plan(const Problem& problem, TileShape tile, const Device& device) {
  int cluster = std::min<long>(wanted_cluster(problem, device), device.max_cluster);
  while (!can_cluster(problem, tile, cluster)) --cluster;
  return step_plan_with(problem, cluster);
}

// Deferred step: one cluster serves one key head of one sequence, whole value heads to each CTA.
constexpr int kShortStep = 4;  // tokens
constexpr int kDeferredCtasPerSm = 2;

// What one variant of the deferred kernel stages at once. The general one takes any arguments, and
// works through its heads one round each.
struct DeferredShape {
  int heads;
  int tokens;
  bool specialised;
  HeadSizes sizes = {};  // exact if specialised, and otherwise the largest that it takes
  // Takes only one token, though an MMA needs room for four, and one value head to a key head.
  bool decodes = false;

  EBBTIDE_HOST_DEVICE constexpr int longest() const { return decodes ? 1 : tokens; }

  // Whether the state is bulk-copied to shared memory, where a long step leaves no room for it.
  EBBTIDE_HOST_DEVICE constexpr bool buffered() const { return tokens <= 2 * kShortStep; }
  // Whether the CTA has a second team of warps. With the state in a buffer, and no next head to
  // fetch into it, a thread needs only half the registers.
  EBBTIDE_HOST_DEVICE constexpr bool in_teams() const { return buffered() && heads == 1; }
};

struct DeferredPlan {
  int cluster;
  int heads;  // value heads of each CTA
  // Only a CTA in rounds uses these two.
  int key_share;
  bool early_prefetch;
};

// Staging takes about as long as a head's arithmetic, so a batch that fills the GPU shares it among
// several heads. In a cluster of CTAs in rounds, each must have channels of q | k to send, since
// that message also tells its peers that it has read the log.
constexpr DeferredPlan deferred_plan(const Problem& problem, int heads_at_once,
                                     const Device& device) {
  const bool fills_gpu = 2 * problem.heads() > 3 * device.multiprocessors;
  int heads = fills_gpu ? std::min(heads_at_once, problem.group) : 1;
  while (problem.group % heads != 0) --heads;
  int cluster = problem.group / heads;
  if (cluster > device.max_cluster ||
      (cluster - 1) * key_share(problem, cluster) >= 2 * problem.key_dim) {
    cluster = 1;
  }
  // Prefetching the state ahead of the inputs delays them, which pays only over many waves of CTAs.
  const bool many_waves = problem.heads() >= 16 * device.multiprocessors;
  return {cluster, problem.group / cluster, key_share(problem, cluster), many_waves};
}

// The deferred step in which a CTA takes one value head, with one team of four warps or two.
struct HeadShape {
  int tokens;
  int teams;
  bool specialised = true;

  constexpr bool operator==(const HeadShape&) const = default;
};

constexpr HeadShape kHeadShapes[] = {{1, 1}, {1, 2},  {4, 1},        {4, 2},        {8, 1},
                                     {8, 2}, {16, 2}, {4, 2, false}, {16, 2, false}};

constexpr bool fits_head_ctas(const Problem& problem, const Device& device) {
  return problem.key_dim == kBlockWidth && problem.value_dim == kBlockWidth &&
         arch_for(device.compute).bulk_copies && problem.group <= device.max_cluster;
}

// Whether a thread of two teams needs so few registers that three such CTAs fit on an SM, where
// shared memory has room for no more.
EBBTIDE_HOST_DEVICE constexpr bool fits_three_in_teams(int tokens, log::Form form,
                                                       bool per_channel) {
  return tokens == 8 && form == log::Form::k16Bit && !per_channel;
}

// A second team shortens a CTA's chain, but repeats some instructions. That pays where the batch,
// or a long step's shared memory, leaves an SM with few CTAs.
constexpr bool needs_two_teams(int tokens, log::Form form, bool per_channel) {
  return tokens > 8 || fits_three_in_teams(tokens, form, per_channel);
}

constexpr HeadShape head_shape(const Problem& problem, log::Form form, bool per_channel,
                               bool specialised, const Device& device) {
  const int tokens = log::tokens_to_stage(problem.max_length, specialised);
  const bool is_small = problem.heads() <= (tokens < 8 ? 2 : 4) * device.multiprocessors;
  const bool has_two = is_small || !specialised || needs_two_teams(tokens, form, per_channel);
  return {tokens, has_two ? 2 : 1, specialised};
}

// A split state has no other kernel. A plain fp32 one is slower here in short steps, and keeps the
// other kernels for long ones too, so that a sequence's bits don't depend on its batch.
constexpr bool is_compiled(HeadShape shape, log::Form form, bool per_channel) {
  if (shape.teams == 1 && needs_two_teams(shape.tokens, form, per_channel)) return false;
  return form == log::Form::kSplit || (form == log::Form::k16Bit && shape.specialised);
}

}  // namespace ebbtide::delta
