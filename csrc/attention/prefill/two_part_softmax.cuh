// Online softmax for a thread's one row, whose scores and products each come in two parts.
//
// As with whole rows, each tile's probabilities are scaled by that tile's own maximum, and its
// product with V is added to true fp32 sums.
#pragma once

#include "attention/prefill/products.cuh"
#include "attention/prefill/queries.cuh"
#include "attention/prefill/row.cuh"

namespace ebbtide::attention {

template <int D>
class TwoPartSoftmax {
  static constexpr int kScores = kPrefillKeys / 4;

 public:
  float to_logit;
  Probabilities probabilities;

  // Takes a tile's scores, and masks them if it is at an edge. Returns whether a logit is large.
  __device__ bool read(const Params& p, const Work& work, int row, int first_key, bool is_edge,
                       const Scores& parts) {
#pragma unroll
    for (int i = 0; i < kScores; ++i) scores_[i] = joined(parts, i);
    scale_ = to_logit;
    if (is_edge) mask(p, work, row, first_key);
    float tops[4] = {scores_[0], scores_[1], scores_[2], scores_[3]};
#pragma unroll
    for (int i = 4; i < kScores; ++i) tops[i % 4] = fmaxf(tops[i % 4], scores_[i]);
    own_ = tile_reference(fmaxf(fmaxf(tops[0], tops[1]), fmaxf(tops[2], tops[3])), scale_);
    return shows_large_logit(own_);
  }

  // Makes the probabilities. The previous tile's P V must have been added.
  __device__ void exponentiate() {
    if (__any_sync(kAllLanes, own_ - reference_ > kMaxWeight)) rescale();
    float sums[4];
#pragma unroll
    for (int i = 0; i < kScores / 4; ++i) {
      float four[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        four[j] = ptx::exp2(fmaf(scores_[4 * i + j], scale_, -own_));
        sums[j] = i ? sums[j] + four[j] : four[j];
      }
      const TwoParts parts(four);
      probabilities[i / 2][i % 2 * 2] = parts.leading;
      probabilities[i / 2][i % 2 * 2 + 1] = parts.remainder;
    }
    weight_ = ptx::exp2(own_ - reference_);
    sum_ = fmaf((sums[0] + sums[1]) + (sums[2] + sums[3]), weight_, sum_);
  }

  // Adds P V to the output. `product` covers the rows of the transposed V from 2 * `first` on.
  template <int Count>
  __device__ void add(const float (&product)[Count], int first) {
#pragma unroll
    for (int i = 0; i < Count / 2; ++i) {
      out_[first / 2 + i] = fmaf(joined(product, i), weight_, out_[first / 2 + i]);
    }
    wgmma::fence_operand(out_);
  }

  __device__ void store(const Params& p, const Partials& partials, const Work& work,
                        int row) const {
    store_row<D>(p, partials, work, row, reference_, sum_, [&](int step) {
      const float* four = out_ + 4 * step;
      return float4{four[0], four[2], four[1], four[3]};
    });
  }

 private:
  // The sum of an element of the thread's upper row of an MMA, and the one below it.
  __device__ static float joined(const float* parts, int i) {
    return parts[i / 2 * 4 + i % 2] + parts[i / 2 * 4 + i % 2 + 2];
  }

  __device__ void mask(const Params& p, const Work& work, int row, int first_key) {
    if (!are_raw_scores_ordered(p, work)) {
#pragma unroll
      for (float& score : scores_) score = capped_logit(p, score, scale_);
      scale_ = 1;
    }
    const uint32_t seen = seen_scores(p, work, row, first_key);
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      if (!(seen & 1u << i)) scores_[i] = -INFINITY;
    }
  }

  __device__ void rescale() {
    const float raised = fmaxf(reference_, own_), shrink = ptx::exp2(reference_ - raised);
    reference_ = raised, sum_ *= shrink;
#pragma unroll
    for (float& value : out_) value *= shrink;
  }

  float scores_[kScores], scale_, own_, weight_;  // of the present tile
  float out_[D / 4] = {}, reference_ = kNoLogit, sum_ = 0;
};

}  // namespace ebbtide::attention
