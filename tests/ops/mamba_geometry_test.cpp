// The Mamba-2 launch plans' invariants. Plain C++, so it needs no GPU.
#undef NDEBUG
#include <cassert>
#include <initializer_list>

#include "mamba/geometry.h"
#include "mamba/prefill/geometry.h"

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

// The chunks tile the sequence, end at its checkpoint, and stop short of the next one's numbers.
void check_chunks(int first_token, prefill::Chunks chunks) {
  const prefill::Plan plan{.spare_chunks = chunks.checkpoint ? 2 : 1};
  assert(plan.first_chunk(0, first_token) + chunks.count() <=
         plan.first_chunk(1, first_token + chunks.length));
  int end = 0;
  for (int index = 0; index < chunks.count(); ++index) {
    assert(chunks[index].start == end);
    assert(chunks[index].tokens > 0 && chunks[index].tokens <= prefill::kChunkTokens);
    end += chunks[index].tokens;
    assert((end == chunks.checkpoint) == (index + 1 == chunks.before_checkpoint()));
  }
  assert(end == chunks.length);
}

constexpr Device kH100{
    .compute = 90, .multiprocessors = 132, .max_cluster = 8, .warpgroup_mma = true};

void check_prefill(const Sizes& sizes, int sequences, int tokens) {
  const prefill::Plan plan = prefill::plan_for(sizes, sequences, tokens, true, true, kH100);
  const int ctas = sizes.groups * plan.parts * std::max(sequences, plan.cuts + 1);
  assert(!plan.has_helpers || (plan.warp_blocks == 1 && ctas <= kH100.multiprocessors));
  assert(plan.width >= sizes.dstate && plan.cta_blocks <= prefill::kWarps * plan.warp_blocks);
  assert(plan.parts == ceil_div(plan.group_blocks, plan.cta_blocks));
  const int head_blocks = sizes.dim / prefill::kBlockRows;
  for (int first = 0; first < plan.group_blocks; first += plan.cta_blocks)
    assert((first + plan.cta_blocks - 1) / head_blocks - first / head_blocks < prefill::kScanHeads);
  assert(plan.cuts < prefill::kMaxSegments && plan.span % prefill::kChunkTokens == 0);
  assert(plan.cuts * plan.span < tokens);
}

constexpr Sizes kNemotron{8, 12, 80, 128};

constexpr prefill::Plan prefill_plan(const Sizes& sizes, int sequences, int tokens) {
  return prefill::plan_for(sizes, sequences, tokens, false, true, kH100);
}

static_assert(prefill_plan(kNemotron, 1, 16000).has_helpers);
static_assert(prefill_plan(kNemotron, 1, 16000).cuts == 0);
static_assert(prefill_plan({8, 8, 64, 128}, 1, 16000).cuts == 7);
static_assert(prefill_plan({8, 8, 64, 128}, 1, 3000).has_helpers);
static_assert(!prefill_plan({8, 8, 64, 128}, 3, 172).has_helpers);
static_assert(prefill_plan({8, 8, 64, 128}, 3, 172).warp_blocks == 1);
static_assert(direct_plan(kNemotron, 1).warps == 5);
static_assert(deferred_plan({1, kNemotron, true}, specialised_shape(128), 4, kH100).heads == 1);
static_assert(deferred_plan({16, kNemotron, true}, specialised_shape(128), 4, kH100).heads == 4);
static_assert(deferred_plan({16, kNemotron, true}, specialised_shape(128), 2, kH100).heads == 6);

// The host wants only kernels that are compiled, and gives a CTA no more than it holds.
void check_row_plans() {
  for (int dim = 16; dim <= 128; dim += 16) {
    for (int length = 1; length <= log::kMaxEntries; ++length) {
      for (const bool specialised : {true, false}) {
        const Problem problem{128, {8, 13, dim, 128}, length > 1};
        const RowShape shape = row_shape(problem.sizes, length, specialised);
        const auto [parts, heads] = row_plan(problem, shape, kH100);
        assert(shape.tokens >= length && std::ranges::count(kRowShapes, shape) == 1);
        assert(heads <= shape.warps && heads * dim <= shape.warps * kWarpSize);
        assert(parts * heads >= 13 && (parts - 1) * heads < 13);
      }
    }
  }
}

int main() {
  check_row_plans();
  for (int first_token = 0; first_token < 40; ++first_token)
    for (int length = 0; length < 100; ++length)
      for (int checkpoint = 0; checkpoint <= length; ++checkpoint)
        check_chunks(first_token, {length, checkpoint});

  for (const int group_heads : {1, 3, 12, 48})
    for (int dim = 16; dim <= 256; dim += 16)
      for (const int dstate : {8, 96, 256})
        for (const int sequences : {1, 300})
          for (const int tokens : {1, 1024, 1025, 16000, 131072})
            check_prefill({2, group_heads, dim, dstate}, sequences, tokens);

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
