// How delta-rule work is cut into warps, CTAs and clusters. Plain C++, shared by host and kernel.
//
// A head's state is value_dim independent columns of key_dim values, contiguous in memory.
#pragma once

#include <algorithm>
#include <numeric>

#include "common/arch.h"

namespace ebbtide::delta {

constexpr int kMinHeadDim = 16;
constexpr int kMaxHeadDim = 128;
// The recurrent kernel alone also takes these, which are OLMo Hybrid's.
constexpr int kOlmoKeyDim = 96;
constexpr int kOlmoValueDim = 192;
constexpr int kMaxWarps = 8;
// Tokens that shared memory holds: the recurrent kernel's chunk, and the fused step's limit.
constexpr int kStagedTokens = 16;
// An item is one token of one value head. A fused-step CTA with more than fit works in rounds.
constexpr int kStagedItems = kStagedTokens;

// The columns that a warp holds in registers.
struct TileShape {
  int segments;    // the warp splits into this many lane groups, each reducing its own columns
  int depth;       // columns in each segment; they share the loads of q and k
  int load_bytes;  // width of a state access

  EBBTIDE_HOST_DEVICE constexpr int columns() const { return segments * depth; }
  EBBTIDE_HOST_DEVICE constexpr int lanes() const { return kWarpSize / segments; }
};

// The general build takes any arguments. The others are pinned to the common case: one for small
// batches, which wait on a chain of latencies, and one for large ones, which wait on memory.
enum class Build { kGeneral, kLatency, kThroughput };

// docs/kernels.md has the measurements behind the choices in this file.
constexpr TileShape tile_shape(int key_dim, int state_bytes, Build build) {
  constexpr int kLoadBytes = 16;
  const int columns = build == Build::kLatency ? 4 : 8;
  const int most_lanes = state_bytes == 4 && columns == 8 ? 16 : 8;
  const int segments = kWarpSize / std::gcd(most_lanes, key_dim * state_bytes / kLoadBytes);
  return {segments, std::max(1, columns / segments), kLoadBytes};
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

  constexpr long heads() const { return long{sequences} * key_heads * group; }
  constexpr bool small_for(const Device& device) const {
    return heads() * 4 <= device.multiprocessors * 3;
  }
};

constexpr Build build_for(const Problem& problem, bool common_case, const Device& device) {
  if (!common_case) return Build::kGeneral;
  return problem.small_for(device) ? Build::kLatency : Build::kThroughput;
}

// Recurrent kernel: a CTA stays within one head. CTAs are wide where that shares the staging of
// several tokens, or keeps a small batch within two CTAs to an SM. They narrow while half of the
// SMs would be idle.
constexpr int recurrent_warps(const Problem& problem, TileShape tile, const Device& device) {
  const int tiles_per_head = problem.value_dim / tile.columns();
  const long tiles = problem.heads() * tiles_per_head;
  const bool crowded = problem.small_for(device) && tiles > kMaxWarps * device.multiprocessors;
  const bool wide = problem.multi_token || crowded;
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

constexpr bool can_cluster(const Problem& problem, TileShape tile, int cluster) {
  if (problem.group % cluster == 0) return true;
  if (cluster % problem.group != 0) return false;
  return problem.value_dim % (cluster / problem.group * tile.columns()) == 0;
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
  const long teams = long{problem.sequences} * problem.key_heads;
  const int sms = device.multiprocessors;
  const bool wide_state = problem.state_bytes == 4;
  if (problem.small_for(device)) {
    // Spread over the SMs. For one token of fp32, the exchange soon costs more than it saves.
    const long most = 2 * sms / teams, enough = std::max<long>(2 * problem.group, sms / 2 / teams);
    return wide_state && !problem.multi_token ? std::min(most, enough) : most;
  }
  // Short-lived CTAs sweep memory in order, which DRAM serves fastest, so each takes one head. It
  // takes half of one where the stores are many, and up to three where a head is little work.
  if (wide_state && problem.multi_token && problem.heads() >= 5 * sms) return 2 * problem.group;
  if (!wide_state && !problem.multi_token && 2 * teams >= 3 * sms) {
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

// What a build stages at once. The general build takes any arguments, a head at a time in rounds.
struct DeferredShape {
  int heads;
  int tokens;
  bool pinned;

  // Few tokens leave room in shared memory for the state to wait in.
  EBBTIDE_HOST_DEVICE constexpr bool buffered() const { return tokens <= kShortStep; }
};

struct DeferredPlan {
  int cluster;
  int heads;  // of a CTA
  int key_share;
  bool early_prefetch;
};

// Staging takes about as long as a head's arithmetic, so a batch that fills the GPU shares it among
// several heads. Every CTA must have keys to send, which also tells its peers that it has read the
// log.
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
  // State that is asked for ahead of the inputs delays them, which pays only over many waves.
  const bool many_waves = problem.heads() >= 16 * device.multiprocessors;
  return {cluster, problem.group / cluster, key_share(problem, cluster), many_waves};
}

}  // namespace ebbtide::delta
