// The launch plans' invariants, for every shape and architecture. Plain C++, so it needs no GPU.
#include "delta/geometry.h"

#include <bit>
#include <cstdio>
#include <cstdlib>

using namespace ebbtide;
using namespace ebbtide::delta;

#define EXPECT(condition)                                                                      \
  if (!(condition)) {                                                                          \
    std::printf("%s fails for %d x %d x %d heads of %d x %d\n", #condition, problem.sequences, \
                problem.key_heads, problem.group, problem.key_dim, problem.value_dim);         \
    std::exit(1);                                                                              \
  }

void check(const Problem& problem, const Device& device, bool specialisable) {
  const Variant variant = variant_for(problem, specialisable, device);
  const TileShape tile = tile_shape(problem.key_dim, problem.state_bytes, variant);
  EXPECT(problem.key_dim * problem.state_bytes % (tile.lanes() * tile.load_bytes) == 0);

  const int warps = recurrent_warps(problem, tile, device);
  EXPECT(warps >= 1 && warps <= kMaxWarps);
  EXPECT(problem.value_dim % (warps * tile.columns()) == 0);

  const int longest_send = problem.sizes().key_blocks() * kBlockWidth;
  const TileShape step_tile = step_tile_shape(problem, variant);
  const StepPlan plan = step_plan(problem, step_tile, device);
  EXPECT(plan.cluster >= 1 && plan.cluster <= device.max_cluster);
  EXPECT(plan.cluster * plan.heads * plan.columns == problem.group * problem.value_dim);
  EXPECT(std::has_single_bit<unsigned>(plan.splits) && (plan.splits == 1 || plan.heads == 1));
  EXPECT(plan.columns % step_tile.columns() == 0);
  EXPECT(plan.splits == 1 || (plan.columns <= kBlockWidth && plan.columns % 4 == 0));
  EXPECT(problem.sizes().wide() || std::has_single_bit<unsigned>(plan.columns));
  EXPECT(plan.cluster * plan.key_share >= 2 * problem.key_dim && plan.key_share % 4 == 0);
  EXPECT(plan.cluster == 1 || plan.key_share <= longest_send);

  for (const int at_once : {1, 2, 3}) {
    const auto [cluster, heads, share, early] = deferred_plan(problem, at_once, device);
    EXPECT(cluster >= 1 && cluster <= device.max_cluster && cluster * heads == problem.group);
    EXPECT(cluster * share >= 2 * problem.key_dim && (cluster - 1) * share < 2 * problem.key_dim);
    EXPECT(cluster == 1 || (share <= longest_send && share % 4 == 0));
    // A peer's later round would read keys that the last CTA has replaced.
    EXPECT(cluster == 1 || heads <= at_once);
  }
}

constexpr Device kH100{90, 132, 8};
constexpr TileShape kTile = tile_shape(128, 4, Variant::kLatency);
constexpr TileShape kOlmoTile = tile_shape(96, 2, Variant::kThroughput);

// Few heads still fill the GPU, and code for an older target never asks for a cluster.
static_assert(step_plan({1, 16, 2, 128, 128, 4, true, 4}, kTile, kH100).cluster == 8);
static_assert(recurrent_warps({1, 2, 2, 128, 128, 4, true, 4}, kTile, kH100) == 2);
static_assert(recurrent_warps({1, 16, 2, 128, 128, 4, true, 4}, kTile, kH100) == kMaxWarps);
static_assert(step_plan({1, 30, 1, 96, 192, 2, false, 1}, kOlmoTile, kH100).cluster == 8);
static_assert(arch_for(80).max_cluster == 1);

// The host wants only kernels that are compiled, and that hold the step.
void check_head_shapes() {
  const Device h100{90, 132, 8, 227 << 10, true};
  for (int length = 1; length <= log::kMaxEntries; ++length) {
    for (int kind = 0; kind < 24; ++kind) {
      const auto form = static_cast<log::Form>(kind / 8);
      const bool per_channel = kind & 2, specialised = kind & 4;
      const int sequences = kind & 1 ? 128 : 1, bytes = form == log::Form::k16Bit ? 2 : 4;
      const Problem problem{sequences, 16, 2, 128, 128, bytes, length > 1, length};
      const HeadShape shape = head_shape(problem, form, per_channel, specialised, h100);
      EXPECT(shape.tokens >= length && std::ranges::count(kHeadShapes, shape) == 1);
      const bool is_wanted = form == log::Form::kSplit || (specialised && bytes == 2);
      EXPECT(is_compiled(shape, form, per_channel) == is_wanted);
    }
  }
}

int main() {
  check_head_shapes();
  for (const Device device : {kH100, Device{80, 132, 1}, Device{90, 6, 4}, Device{120, 188, 8}})
    for (const int sequences : {1, 2, 3, 7, 16, 128, kMaxSequences})
      for (const int key_heads : {1, 2, 16})
        for (int group = 1; group <= 128; ++group)
          for (const int key_dim : kKeyDims)
            for (const int value_dim : kValueDims)
              for (const int bytes : {2, 4})
                for (const int length : {1, 4, 100}) {
                  const Problem problem{sequences, key_heads, group,       key_dim,
                                        value_dim, bytes,     length == 4, length};
                  check(problem, device, false);
                  const bool olmo = key_dim == 96 && value_dim == 192;
                  if (olmo || (key_dim == 128 && value_dim == 128)) check(problem, device, true);
                }
}
