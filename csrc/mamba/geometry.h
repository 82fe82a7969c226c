// How Mamba-2 work is cut into warps and CTAs. Plain C++, shared by host and kernel.
//
// docs/design/kernels.md has the reasons behind the choices in this file.
#pragma once

#include <algorithm>

#include "mamba/params.h"
#include "state_log/log.h"

namespace ebbtide::mamba {

constexpr int kStateSizeStep = 8;  // keeps every row aligned to 16 bytes
constexpr int kUsualStateSize = 128;
constexpr int kMaxStateSize = 256;
constexpr int kPassTokens = 4;  // tokens that are staged at once
constexpr int kMaxWarps = 8;
constexpr int kComputeWarps = 4;  // in a CTA of the horizontal kernel

enum class Algorithm : int { kSimple, kVertical, kHorizontal };

// The rows of a head's state that a warp holds in registers.
struct TileShape {
  int width;  // dstate, padded
  int lanes;  // lanes that share a row
  int depth;  // rows that those lanes hold; they share the loads of B and C

  EBBTIDE_HOST_DEVICE constexpr int rows() const { return kWarpSize / lanes * depth; }
};

EBBTIDE_HOST_DEVICE constexpr int width_for(int dstate) {
  return dstate <= kUsualStateSize ? kUsualStateSize : kMaxStateSize;
}

// A lane holds 32 values. All variants of an algorithm have the same tile, so that the order of a
// row's sums doesn't depend on the batch.
EBBTIDE_HOST_DEVICE constexpr TileShape tile_shape(Algorithm algorithm, int width) {
  const int lanes = algorithm == Algorithm::kVertical ? kWarpSize
                    : algorithm == Algorithm::kSimple ? 16
                                                      : 8;
  return {width, lanes, 32 * lanes / width};
}

EBBTIDE_HOST_DEVICE constexpr TileShape direct_tile(int dstate) {
  return tile_shape(Algorithm::kSimple, width_for(dstate));
}

struct Problem {
  int sequences;
  Sizes sizes;
  bool multi_token;  // more tokens than sequences

  constexpr long heads() const { return long{sequences} * sizes.groups * sizes.group_heads; }
};

// The plan of the simple and vertical kernels. A CTA stays within one head, which is split evenly.
// CTAs are large where that shares the staging of several tokens.
struct UpdatePlan {
  int parts;  // CTAs to a head
  int warps;
};

constexpr UpdatePlan update_plan_with(int dim, TileShape tile, int most_warps) {
  const int tiles = ceil_div(dim, tile.rows()), parts = ceil_div(tiles, most_warps);
  return {parts, ceil_div(tiles, parts)};
}

constexpr UpdatePlan update_plan(const Problem& problem, TileShape tile) {
  return update_plan_with(problem.sizes.dim, tile, problem.multi_token ? kMaxWarps : 5);
}

// The direct kernel takes whole tiles. Its warps share nothing, so its CTAs are small.
constexpr UpdatePlan direct_plan(const Sizes& sizes, int tokens) {
  const int tiles = sizes.dim / direct_tile(sizes.dstate).rows();
  int warps = tokens == 1 ? 5 : 2;
  while (tiles % warps != 0) --warps;
  return {tiles / warps, warps};
}

// Deferred step: a CTA takes whole heads of one group, and its warps take their tiles round-robin.
constexpr int kShortStep = 4;  // tokens

// What one variant of the deferred kernel stages at once.
struct DeferredShape {
  int tokens;
  int dstate;  // the most, or in a specialised kernel the only value
  int rows;    // state rows, over all the CTA's heads
  bool specialised;

  // Whether the state is bulk-copied to shared memory, where only a short step leaves room for it.
  EBBTIDE_HOST_DEVICE constexpr bool buffered() const {
    return specialised && tokens <= kShortStep;
  }
};

constexpr DeferredShape specialised_shape(int dstate) {
  return {kShortStep, dstate, dstate <= kUsualStateSize ? 512 : 256, true};
}

constexpr DeferredShape kGeneralShape{log::kMaxEntries, kMaxStateSize, 256, false};

struct DeferredPlan {
  int parts;  // CTAs to a group
  int heads;  // heads of each CTA but the last
};

constexpr DeferredPlan deferred_plan_with(const Sizes& sizes, int most_heads) {
  const int parts = ceil_div(sizes.group_heads, most_heads);
  return {parts, ceil_div(sizes.group_heads, parts)};
}

// A CTA's heads share the staging of B and C, so it takes as many as fit, but no more than this,
// which leaves one full wave of CTAs.
constexpr long filling_heads(const Problem& problem, const Device& device) {
  return (problem.heads() - 1) / (2 * device.multiprocessors) + 1;
}

// Past this much state to a CTA, the last wave's tail costs more than that saves.
constexpr int kMostBufferedBytes = 160 << 10;

constexpr DeferredPlan deferred_plan(const Problem& problem, DeferredShape shape, int state_bytes,
                                     const Device& device) {
  const int worthwhile = kMostBufferedBytes / (shape.dstate * state_bytes);
  const int rows = shape.buffered() ? std::min(shape.rows, worthwhile) : shape.rows;
  const long fitting = std::min(log::kWarps, rows / problem.sizes.dim);
  return deferred_plan_with(problem.sizes, std::min(filling_heads(problem, device), fitting));
}

// The deferred step in which a CTA takes whole heads, with a thread for each row.
struct RowShape {
  int tokens;
  int warps;
  bool specialised = true;

  constexpr bool operator==(const RowShape&) const = default;
};

constexpr RowShape kRowShapes[] = {{1, 4}, {4, 4}, {8, 4},  {16, 4},       {1, 5},
                                   {4, 5}, {8, 5}, {16, 5}, {4, 5, false}, {16, 5, false}};

// Five warps take two heads of 80 rows.
constexpr RowShape row_shape(const Sizes& sizes, int max_length, bool specialised) {
  return {log::tokens_to_stage(max_length, specialised), sizes.dim == 80 || !specialised ? 5 : 4,
          specialised};
}

// A split state has no other kernel. For a plain fp32 one, a short step is faster in turns.
constexpr bool is_compiled(RowShape shape, log::Form form) {
  if (form == log::Form::kSplit) return true;
  return shape.specialised && (form == log::Form::k16Bit || shape.tokens > kShortStep);
}

// A warp stages each head's scalars.
constexpr DeferredPlan row_plan(const Problem& problem, RowShape shape, const Device& device) {
  const long fitting = std::min(shape.warps, shape.warps * kWarpSize / problem.sizes.dim);
  return deferred_plan_with(problem.sizes, std::min(filling_heads(problem, device), fitting));
}

}  // namespace ebbtide::mamba
