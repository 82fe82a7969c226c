// Online softmax for a consumer thread's two rows, or "halves", of a prefill tile.
//
// Each tile's probabilities are scaled by that tile's own maximum, so e4m3 loses none to a large
// logit elsewhere. Its product with V starts from zero and is then added, times the tile's weight,
// to true fp32 sums. Their reference is 0 until a logit is large, since fp32 holds all other
// weights.
#pragma once

#include "attention/prefill/exact_scores.cuh"

namespace ebbtide::attention {

// The maxima of the thread's own scores in its two rows.
__device__ inline float2 lane_maxima(const Scores& scores) {
  float top[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
  for (int i = 4; i < kPrefillKeys / 2; ++i) top[i % 4] = fmaxf(top[i % 4], scores[i]);
  return {fmaxf(top[0], top[1]), fmaxf(top[2], top[3])};
}

// Whether a logit is its score times a positive factor, so that the raw scores give the maximum.
__device__ inline bool are_raw_scores_ordered(const Params& p, const Work& work) {
  return p.softcap == 0 && work.logit_scale > 0x1p-50f;
}

// A mask with a bit for each of the thread's scores in a row, set for the tile's keys before `key`.
__device__ inline uint32_t held_before(int key) {
  const int own =
      min(max(key - static_cast<int>(ptx::fresh_thread_index() % 4) * 2, 0), kPrefillKeys);
  return __funnelshift_lc(~0u, 0, own / 8 * 2 + min(own % 8, 2));
}

template <int D>
class PrefillSoftmax {
  // Exponents of two: a tile's largest probability, and the largest weight before a rescale.
  static constexpr float kTop = 8, kMaxWeight = 40;

 public:
  float to_logit[2];
  uint32_t probabilities[kPrefillKeys / 32][4];  // P in e4m3, as WGMMA's A operand

  // Applies the mask and the softcap, and returns the positive factors that make logits of the
  // scores. `row` is the thread's first.
  __device__ float2 mask(const Params& p, const Work& work, int row, int first_key,
                         Scores& scores) const {
    float scale[2] = {to_logit[0], to_logit[1]};
    if (!are_raw_scores_ordered(p, work)) {
#pragma unroll
      for (int i = 0; i < kPrefillKeys / 2; ++i) {
        const float logit = scores[i] * scale[i / 2 % 2];
        scores[i] = p.softcap > 0 ? soft_capped(p, logit) : logit;
      }
      scale[0] = scale[1] = 1;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Range seen = keys_seen(p, work.rows, row + 8 * half, row + 8 * half);
      const uint32_t kept =
          held_before(seen.end - first_key) & ~held_before(seen.begin - first_key);
#pragma unroll
      for (int i = 0; i < kPrefillKeys / 4; ++i) {
        if (!(kept & 1u << i)) scores[i / 2 * 4 + 2 * half + i % 2] = -INFINITY;
      }
    }
    return {scale[0], scale[1]};
  }

  __device__ static float2 tile_references(float2 lane_tops, float2 scale) {
    return {fmaxf(fmaf(quad_max(lane_tops.x), scale.x, -kTop), kNoLogit),
            fmaxf(fmaf(quad_max(lane_tops.y), scale.y, -kTop), kNoLogit)};
  }

  __device__ static bool is_large(float2 own) {
    const auto one = [](float each) {
      return (fabsf(each + kTop) > kLargeLogit) & (each > kNoLogit);
    };
    return one(own.x) | one(own.y);
  }

  // Moves the rows' references if a tile's `own` are far above them, and returns the differences.
  __device__ float2 follow(float2 own) {
    forget_unused_references();
    if (__any_sync(kAllLanes, fmaxf(own.x - reference_[0], own.y - reference_[1]) > kMaxWeight)) {
      rescale(0, own.x), rescale(1, own.y);
    }
    return {own.x - reference_[0], own.y - reference_[1]};
  }

  // Makes the probabilities, given the tile's `own` references and the logarithms of its weights.
  // The previous tile's P V must have been added.
  __device__ void exponentiate(Scores& scores, float2 scale, float2 own, float2 weights) {
    float sums[2][2];
#pragma unroll
    for (int i = 0; i < kPrefillKeys / 2; ++i) {
      const int half = i / 2 % 2;
      scores[i] = ptx::exp2(fmaf(scores[i], half ? scale.y : scale.x, half ? -own.y : -own.x));
      sums[half][i % 2] = i < 4 ? scores[i] : sums[half][i % 2] + scores[i];
    }
#pragma unroll
    for (int i = 0; i < kPrefillKeys / 8; ++i) {
      const float* pairs = scores + i / 2 * 8 + i % 2 * 2;
      probabilities[i / 4][i % 4] = narrow_to_e4m3({pairs[0], pairs[1], pairs[4], pairs[5]});
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      weight_[half] = ptx::exp2(half ? weights.y : weights.x);
      sum_[half] = fmaf(sums[half][0] + sums[half][1], weight_[half], sum_[half]);
    }
  }

  // Adds P V to the output. `product` covers the rows of the transposed V from 2 * `first` on.
  template <int Count>
  __device__ void add(const float (&product)[Count], int first) {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      out_[first + i] = fmaf(product[i], weight_[i / 2 % 2], out_[first + i]);
    }
  }

  // Keeps the compiler from delaying add() past later code, which may need the product's registers.
  __device__ void fence_operand() { wgmma::fence_operand(out_); }

  __device__ void store(const Params& p, const Partials& partials, const Work& work,
                        int first_row) {
    const int lane = threadIdx.x % 4;
    forget_unused_references();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + 8 * half;
      const float sum = warp_reduce_sum<4>(sum_[half]);
      const auto columns = [&](int step) {
        const float* even = out_ + 8 * step + 2 * half;
        return float4{even[0], even[4], even[1], even[5]};
      };
      if (row >= work.rows.count) continue;
      if (work.part.is_whole()) {
        const Row target(p, work.rows, row);
        const float factor = target.normaliser(p, work, reference_[half], sum, lane == 0);
        char* address = target.output(p, 4 * lane);
#pragma unroll
        for (int step = 0; step < D / 16; ++step) {
          store_output(p, address + 32 * step, times(columns(step), factor));
        }
      } else {
        if (lane == 0)
          partials.stats[work.part.slot() * partials.rows + row] = {reference_[half], sum};
        float4* address = &partials.columns<D>(work.part.slot(), row, 4 * lane);
#pragma unroll
        for (int step = 0; step < D / 16; ++step) address[4 * step] = columns(step);
      }
    }
  }

 private:
  // A row that has seen no key must not outweigh logits far below 0.
  __device__ void forget_unused_references() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (quad_max(sum_[half]) == 0) reference_[half] = kNoLogit;
    }
  }

  __device__ void rescale(int half, float own) {
    const float raised = fmaxf(reference_[half], own),
                shrink = ptx::exp2(reference_[half] - raised);
    reference_[half] = raised;
    sum_[half] *= shrink;
#pragma unroll
    for (int i = 0; i < D / 4; ++i) out_[i / 2 * 4 + 2 * half + i % 2] *= shrink;
  }

  float out_[D / 2] = {};
  float reference_[2] = {}, sum_[2] = {}, weight_[2];
};

}  // namespace ebbtide::attention
