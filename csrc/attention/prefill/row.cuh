// A query row as a consumer holds it, in four neighbouring lanes: its mask, and its result.
#pragma once

#include "attention/prefill/exact_scores.cuh"

namespace ebbtide::attention {

// Exponents of two: a tile's largest probability, and the largest weight before a rescale.
constexpr float kTopProbability = 8, kMaxWeight = 40;

// Whether a logit is its score times a positive factor, so that the raw scores give the maximum.
__device__ inline bool are_raw_scores_ordered(const Params& p, const Work& work) {
  return p.softcap == 0 && work.logit_scale > 0x1p-50f;
}

// The logit of a score, for where that doesn't hold.
__device__ inline float capped_logit(const Params& p, float score, float scale) {
  const float logit = score * scale;
  return p.softcap > 0 ? soft_capped(p, logit) : logit;
}

// The work's tiles in which each row from `first` to `last` sees every key, and has no softcap.
__device__ inline Range unmasked_tiles(const Params& p, const Work& work, int first, int last) {
  if (!are_raw_scores_ordered(p, work)) return {};
  const Range common = keys_seen(p, work.rows, last, first);
  return {ceil_div(common.begin - work.first_key, kPrefillKeys),
          min((common.end - work.first_key) / kPrefillKeys, work.tiles)};
}

// A mask with a bit for each of the thread's scores in a row, set for the keys that the row sees.
__device__ inline uint32_t seen_scores(const Params& p, const Work& work, int row, int first_key) {
  const auto before = [&](int key) {
    const int own = key - first_key - static_cast<int>(ptx::fresh_thread_index() % 4) * 2;
    const int clamped = min(max(own, 0), kPrefillKeys);
    return __funnelshift_lc(~0u, 0, clamped / 8 * 2 + min(clamped % 8, 2));
  };
  const Range seen = keys_seen(p, work.rows, row, row);
  return before(seen.end) & ~before(seen.begin);
}

// What a tile's logits are measured from, given the largest of the lane's scores.
__device__ inline float tile_reference(float lane_top, float scale) {
  return fmaxf(fmaf(quad_max(lane_top), scale, -kTopProbability), kNoLogit);
}

__device__ inline bool shows_large_logit(float reference) {
  return (fabsf(reference + kTopProbability) > kLargeLogit) & (reference > kNoLogit);
}

// Writes the row's output or partial result. `columns(step)` gives the lane's four of 16 columns.
template <int D, typename Columns>
__device__ inline void store_row(const Params& p, const Partials& partials, const Work& work,
                                 int row, float reference, float lane_sum, Columns columns) {
  const int lane = threadIdx.x % 4;
  const float sum = warp_reduce_sum<4>(lane_sum);
  if (row >= work.rows.count) return;
  if (work.part.is_whole()) {
    const Row target(p, work.rows, row);
    const float factor = target.normaliser(p, work, reference, sum, lane == 0);
    char* address = target.output(p, 4 * lane);
#pragma unroll
    for (int step = 0; step < D / 16; ++step) {
      store_output(p, address + 32 * step, times(columns(step), factor));
    }
  } else {
    if (lane == 0) partials.stats[work.part.slot() * partials.rows + row] = {reference, sum};
    float4* address = &partials.columns<D>(work.part.slot(), row, 4 * lane);
#pragma unroll
    for (int step = 0; step < D / 16; ++step) address[4 * step] = columns(step);
  }
}

}  // namespace ebbtide::attention
