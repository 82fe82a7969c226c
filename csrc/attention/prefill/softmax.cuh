// Online softmax for a consumer thread's two rows, or "halves", of a prefill tile.
//
// Each tile's probabilities are scaled by that tile's own maximum, so e4m3 loses none to a large
// logit elsewhere. Its product with V starts from zero and is then added, times the tile's weight,
// to true fp32 sums. Their reference is 0 until a logit is large, since fp32 holds all other
// weights.
#pragma once

#include "attention/prefill/products.cuh"
#include "attention/prefill/row.cuh"

namespace ebbtide::attention {

// The maxima of the thread's own scores in its two rows.
__device__ inline float2 lane_maxima(const Scores& scores) {
  float top[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
  for (int i = 4; i < kPrefillKeys / 2; ++i) top[i % 4] = fmaxf(top[i % 4], scores[i]);
  return {fmaxf(top[0], top[1]), fmaxf(top[2], top[3])};
}

template <int D>
class PrefillSoftmax {
 public:
  float to_logit[2];
  Probabilities probabilities;

  // Applies the mask and the softcap, and returns the positive factors that make logits of the
  // scores. `row` is the thread's first.
  __device__ float2 mask(const Params& p, const Work& work, int row, int first_key,
                         Scores& scores) const {
    float scale[2] = {to_logit[0], to_logit[1]};
    if (!are_raw_scores_ordered(p, work)) {
#pragma unroll
      for (int i = 0; i < kPrefillKeys / 2; ++i) {
        scores[i] = capped_logit(p, scores[i], scale[i / 2 % 2]);
      }
      scale[0] = scale[1] = 1;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t seen = seen_scores(p, work, row + 8 * half, first_key);
#pragma unroll
      for (int i = 0; i < kPrefillKeys / 4; ++i) {
        if (!(seen & 1u << i)) scores[i / 2 * 4 + 2 * half + i % 2] = -INFINITY;
      }
    }
    return {scale[0], scale[1]};
  }

  __device__ static float2 tile_references(float2 lane_tops, float2 scale) {
    return {tile_reference(lane_tops.x, scale.x), tile_reference(lane_tops.y, scale.y)};
  }

  __device__ static bool is_large(float2 own) {
    return shows_large_logit(own.x) | shows_large_logit(own.y);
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
    forget_unused_references();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto columns = [&](int step) {
        const float* even = out_ + 8 * step + 2 * half;
        return float4{even[0], even[4], even[1], even[5]};
      };
      store_row<D>(p, partials, work, first_row + 8 * half, reference_[half], sum_[half], columns);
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
