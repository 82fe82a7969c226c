// The Mamba-2 launch plans' invariants. Plain C++, so it needs no GPU.
#undef NDEBUG
#include <cassert>
#include <initializer_list>

#include "mamba/geometry.h"

using namespace ebbtide;
using namespace ebbtide::mamba;

void check_update(const Problem& problem, TileShape tile) {
  assert(tile.width >= problem.sizes.dstate && tile.lanes / tile.depth >= kPassTokens);
  const auto [parts, warps] = update_plan(problem, tile);
  assert(warps >= 1 && warps <= kMaxWarps);
  assert(parts * warps * tile.rows() >= problem.sizes.dim);
  assert((parts - 1) * warps * tile.rows() < problem.sizes.dim);
}

void check_deferred(const Problem& problem, DeferredShape shape, int bytes, const Device& device) {
  const auto [parts, heads] = deferred_plan(problem, shape, bytes, device);
  assert(heads >= 1 && heads <= log::kWarps && heads * problem.sizes.dim <= shape.rows);
  assert(parts * heads >= problem.sizes.group_heads);
  assert((parts - 1) * heads < problem.sizes.group_heads);
}

constexpr Device kH100{90, 132, 8};
constexpr Sizes kNemotron{8, 12, 80, 128};

static_assert(direct_plan(kNemotron, 1).warps == 5);
static_assert(deferred_plan({1, kNemotron, true}, specialised_shape(128), 4, kH100).heads == 1);
static_assert(deferred_plan({16, kNemotron, true}, specialised_shape(128), 4, kH100).heads == 4);
static_assert(deferred_plan({16, kNemotron, true}, specialised_shape(128), 2, kH100).heads == 6);

int main() {
  // A quotient can be wrong only next to a multiple.
  for (int divisor = 1; divisor <= kMaxHeads; ++divisor)
    for (int multiple = divisor; multiple <= kMaxHeads; multiple += divisor)
      for (const int number : {multiple - 1, multiple})
        assert(Divisor::of(divisor).divide(number) == number / divisor);

  for (const int dstate : {8, 128, 136, 256})
    for (int dim = 1; dim <= 300; ++dim)
      for (const Algorithm algorithm : {Algorithm::kSimple, Algorithm::kVertical})
        for (const bool multi_token : {false, true})
          check_update({1, {1, 1, dim, dstate}, multi_token},
                       tile_shape(algorithm, width_for(dstate)));

  for (const int dstate : {64, 96, 128, 256})
    for (int rows = direct_tile(dstate).rows(), dim = rows; dim <= 300; dim += rows)
      for (const int tokens : {1, kPassTokens}) {
        const auto [parts, warps] = direct_plan({1, 1, dim, dstate}, tokens);
        assert(parts * warps * rows == dim && warps <= kMaxWarps);
      }

  for (const Device device : {kH100, Device{80, 6, 1}})
    for (const int sequences : {1, 3, 16, 128, kMaxSequences})
      for (int group_heads = 1; group_heads <= 128; ++group_heads)
        for (int dim = 16; dim <= log::kBlockColumns; dim += 16)
          for (const DeferredShape shape : {specialised_shape(64), specialised_shape(128),
                                            specialised_shape(256), kGeneralShape})
            for (const int bytes : {2, 4})
              check_deferred({sequences, {8, group_heads, dim, 128}, true}, shape, bytes, device);
}
