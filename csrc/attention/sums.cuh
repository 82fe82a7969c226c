// Four columns of a row's result over some of its keys, and how such results are merged.
#pragma once

#include "attention/rows.cuh"

namespace ebbtide::attention {

struct Sums {
  float2 stats = {kNoLogit, 0};  // as in Partials
  float4 values = {};

  template <int Count>
  __device__ static Sums of(const Sums (&parts)[Count]) {
    Sums total;
#pragma unroll
    for (int i = 0; i < Count; ++i) total.stats.x = fmaxf(total.stats.x, parts[i].stats.x);
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const float weight = ptx::exp2(parts[i].stats.x - total.stats.x);
      total.stats.y += parts[i].stats.y * weight;
      total.values = plus(total.values, times(parts[i].values, weight));
    }
    return total;
  }

  __device__ Sums from_lane(int xor_mask) const {
    const auto other = [&](float value) { return __shfl_xor_sync(kAllLanes, value, xor_mask); };
    return {{other(stats.x), other(stats.y)},
            {other(values.x), other(values.y), other(values.z), other(values.w)}};
  }

  // The sums must cover all of the row's keys.
  __device__ void write_output(const Params& p, const Work& work, int row, int column) const {
    const Row target(p, work.rows, row);
    const float factor = target.normaliser(p, work, stats.x, stats.y, column == 0);
    store_output(p, target.output(p, column), times(values, factor));
  }
};

}  // namespace ebbtide::attention
