// Online softmax for the consumer warpgroup's rows.
//
// Every warp has some keys of every row, so a row's reference is in shared memory. It is raised
// only when a probability would outgrow fp16, and so most tiles need no reduction but a vote. One
// thread, the row's keeper, moves it.
#pragma once

#include "attention/decode/products.cuh"

namespace ebbtide::attention {

// A consumer's index is one less than that of its warpgroup, which is also its named barrier's.
__device__ inline int consumer_barrier() { return threadIdx.x / wgmma::kThreads; }

__device__ inline void synchronise_consumer() {
  ptx::named_barrier(consumer_barrier(), wgmma::kThreads);
}

__device__ inline int consumer_warp() { return threadIdx.x / kWarpSize % 4; }

template <int D, int N>
class DecodeSoftmax {
  static constexpr int kKeyBlocks = decode_keys(D) / 64, kColumnBlocks = D / 64;
  // Exponents of two. A rescale sets the largest probability to 2^kTop, and the next one comes when
  // a probability would exceed 2^kCeiling.
  static constexpr float kTop = 7, kCeiling = 15;

 public:
  using Scores = BlockSums<N>[kKeyBlocks];
  using Outputs = BlockSums<N>[kColumnBlocks];
  using Probabilities = Panel<N>[4 * kKeyBlocks];

  Outputs out = {};

  __device__ explicit DecodeSoftmax(RowNotes<N>& notes) : notes_(notes) {}

  // Applies the softcap and the mask.
  __device__ static void mask(const Params& p, Scores& scores, const Queries<D, N>& queries,
                              int first_key) {
    if (p.softcap > 0) {
#pragma unroll
      for (int own = 0; own < kOwnRows; ++own) {
        const float scale = queries.to_logit[row_of(own)], inverse = ptx::reciprocal(scale);
#pragma unroll
        for (int i = 0; i < 2 * kKeyBlocks; ++i) {
          float& score = scores[i / 2][at(own, i % 2)];
          score = soft_capped(p, score * scale) * inverse;
        }
      }
    }
    const int key = first_key + 16 * consumer_warp() + lane() / 4;
#pragma unroll
    for (int own = 0; own < kOwnRows; ++own) {
      const Range seen = queries.seen[row_of(own)];
#pragma unroll
      for (int i = 0; i < 2 * kKeyBlocks; ++i) {
        if (!seen.holds(key + i / 2 * 64 + i % 2 * 8)) scores[i / 2][at(own, i % 2)] = -INFINITY;
      }
    }
  }

  // Call this while a tile's scores are being computed. A raise loads the terms again.
  __device__ void load_terms() {
#pragma unroll
    for (int j = 0; j < N / 8; ++j) {
      terms_[j] = *reinterpret_cast<const float4*>(&notes_.terms[row_of(2 * j)]);
    }
  }

  // Raises the references that a tile's scores need raised. It has a barrier, which also shows that
  // the previous tile's probabilities have been read.
  __device__ void settle_references(const Scores& scores, const Queries<D, N>& queries,
                                    bool is_first) {
    if (!is_first && !ptx::any_at_barrier(consumer_barrier(), wgmma::kThreads, outgrows(scores))) {
      return;
    }
    share(
        notes_.tops, [&](int own) { return own_top(scores, own); },
        [](float a, float b) { return fmaxf(a, b); });
    synchronise_consumer();
    if (const int row = kept_row(); row < N) raise(row, queries.to_logit[row]);
    synchronise_consumer();
    load_terms();
    if (is_first) return;
    scale_rows(out, notes_.factor);
#pragma unroll
    for (int own = 0; own < kOwnRows; ++own) totals_[own] *= notes_.factor[row_of(own)];
  }

  __device__ void exponentiate(const Scores& scores, Probabilities& probabilities) {
#pragma unroll
    for (int j = 0; j < N / 8; ++j) {
#pragma unroll
      for (int block = 0; block < kKeyBlocks; ++block) {
        float weights[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          weights[i] = ptx::exp2(exponent(scores[block][4 * j + i], terms_[j], i % 2));
          totals_[2 * j + i % 2] += weights[i];
        }
        ptx::store_two_transposed(probabilities[4 * block + consumer_warp()].chunks[j],
                                  {pack<__half>(weights), pack<__half>(weights + 2)});
      }
    }
  }

  __device__ void hand_over(Handover<D, N>& handover) const {
    share_totals(handover.totals);
    if (kept_row() < N) handover.reference[kept_row()] = reference_;
#pragma unroll
    for (int i = 0; i < kColumnBlocks * N / 8; ++i) {
      const float* four = out[i / (N / 8)] + i % (N / 8) * 4;
      own_sums(handover, i) = {four[0], four[1], four[2], four[3]};
    }
  }

  // Writes the output or a partial result, with the other consumer's sums if there are any.
  __device__ void store(const Params& p, const Partials& partials, const Work& work,
                        Handover<D, N>* handed) {
    const int rows = work.rows.count;
    share_totals(notes_.totals);
    synchronise_consumer();
    if (kept_row() < rows) note_result(p, partials, work, handed);
    synchronise_consumer();
    scale_rows(out, notes_.factor);
    if (handed) add_handed(*handed);
    const int column = 16 * consumer_warp() + lane() / 4 * 2;
    if (work.part.is_whole()) {
      for_each_pair(rows, [&](char* row, int block, float2 values) {
        store_output(p, row + 2 * (column + 64 * block), values);
      });
    } else {
      for_each_pair(rows, [&](char* row, int block, float2 values) {
        ptx::store_words(row + 4 * (column + 64 * block),
                         {__float_as_uint(values.x), __float_as_uint(values.y)});
      });
    }
  }

 private:
  static constexpr int kOwnRows = N / 4;

  __device__ static int lane() { return threadIdx.x % kWarpSize; }
  __device__ static int row_of(int own) { return own / 2 * 8 + own % 2 + lane() % 4 * 2; }
  // The index in a BlockSums of one of the thread's rows, for its upper or lower key or column.
  __device__ static constexpr int at(int own, int lower) {
    return own / 2 * 4 + own % 2 + 2 * lower;
  }

  // The row that the thread keeps, if it is below N.
  __device__ static int kept_row() { return threadIdx.x % wgmma::kThreads; }

  // The entries of the thread's two rows among the jth eight.
  __device__ static float2 pair(const float (&by_row)[N], int j) {
    return *reinterpret_cast<const float2*>(&by_row[row_of(2 * j)]);
  }

  template <int Blocks>
  __device__ static void scale_rows(BlockSums<N> (&sums)[Blocks], const float (&factors)[N]) {
#pragma unroll
    for (int j = 0; j < N / 8; ++j) {
      const float2 factor = pair(factors, j);
#pragma unroll
      for (int i = 0; i < 4 * Blocks; ++i)
        sums[i / 4][4 * j + i % 4] *= i % 2 ? factor.y : factor.x;
    }
  }

  __device__ static float own_top(const Scores& scores, int own) {
    float top = scores[0][at(own, 0)];
#pragma unroll
    for (int i = 1; i < 2 * kKeyBlocks; ++i) top = fmaxf(top, scores[i / 2][at(own, i % 2)]);
    return top;
  }

  __device__ static float exponent(float score, float4 terms, bool is_second) {
    return is_second ? fmaf(score, terms.z, -terms.w) : fmaf(score, terms.x, -terms.y);
  }

  __device__ bool outgrows(const Scores& scores) const {
    float largest[2] = {};
#pragma unroll
    for (int own = 0; own < kOwnRows; ++own) {
      const float top = exponent(own_top(scores, own), terms_[own / 2], own % 2);
      largest[own % 2] = fmaxf(largest[own % 2], top);
    }
    return fmaxf(largest[0], largest[1]) > kCeiling;
  }

  // Reduces `value(own)` over the lanes that have each row, and writes the warp's results.
  template <typename Value, typename Reduce>
  __device__ static void share(WarpValues<N>& results, Value value, Reduce reduce) {
#pragma unroll
    for (int j = 0; j < N / 8; ++j) {
      // The first exchange leaves each lane one of its two rows.
      const bool is_second = lane() & 4;
      const float first = value(2 * j), second = value(2 * j + 1);
      float all = reduce(is_second ? second : first,
                         __shfl_xor_sync(kAllLanes, is_second ? first : second, 4));
      all = reduce(all, __shfl_xor_sync(kAllLanes, all, 8));
      all = reduce(all, __shfl_xor_sync(kAllLanes, all, 16));
      if (lane() < 8) results[consumer_warp()][row_of(2 * j) + is_second] = all;
    }
  }

  __device__ void share_totals(WarpValues<N>& totals) const {
    share(totals, [&](int own) { return totals_[own]; }, [](float a, float b) { return a + b; });
  }

  __device__ static float total_of(const WarpValues<N>& totals, int row) {
    return (totals[0][row] + totals[1][row]) + (totals[2][row] + totals[3][row]);
  }

  // Only a row that needs it is raised, so that no row's rounding depends on another.
  __device__ void raise(int row, float to_logit) {
    const WarpValues<N>& tops = notes_.tops;
    const float top = fmaxf(fmaxf(tops[0][row], tops[1][row]), fmaxf(tops[2][row], tops[3][row]));
    const bool needs_it = fmaf(top, to_logit, -reference_) > kCeiling;
    const float raised = needs_it ? __fmaf_ru(top, to_logit, -kTop) : reference_;
    notes_.factor[row] = ptx::exp2(reference_ - raised);
    notes_.terms[row] = {to_logit, reference_ = raised};
  }

  __device__ static float4& own_sums(Handover<D, N>& handover, int i) {
    return handover.sums[i / (N / 8)][i % (N / 8)][threadIdx.x % wgmma::kThreads];
  }

  // A keeper works out where its row goes, and with which factors.
  __device__ void note_result(const Params& p, const Partials& partials, const Work& work,
                              const Handover<D, N>* handed) {
    const int row = kept_row();
    const float2 own{reference_, total_of(notes_.totals, row)};
    const float2 other = handed ? float2{handed->reference[row], total_of(handed->totals, row)}
                                : float2{kNoLogit, 0};
    const float reference = fmaxf(own.x, other.x);
    const float2 weights{ptx::exp2(own.x - reference), ptx::exp2(other.x - reference)};
    const float sum = fmaf(other.y, weights.y, own.y * weights.x);
    float factor = 1;
    if (work.part.is_whole()) {
      const Row target(p, work.rows, row);
      factor = target.normaliser(p, work, reference, sum, true);
      notes_.target[row] = target.output(p, 0);
    } else {
      partials.stats[work.part.slot() * partials.rows + row] = {reference, sum};
      notes_.target[row] = reinterpret_cast<char*>(&partials.columns<D>(work.part.slot(), row, 0));
    }
    notes_.factor[row] = factor * weights.x, notes_.handed_factor[row] = factor * weights.y;
  }

  __device__ void add_handed(Handover<D, N>& handed) {
#pragma unroll
    for (int i = 0; i < kColumnBlocks * N / 8; ++i) {
      const float2 factor = pair(notes_.handed_factor, i % (N / 8));
      const float4 other = own_sums(handed, i);
      float* four = out[i / (N / 8)] + i % (N / 8) * 4;
      four[0] = fmaf(other.x, factor.x, four[0]), four[1] = fmaf(other.y, factor.y, four[1]);
      four[2] = fmaf(other.z, factor.x, four[2]), four[3] = fmaf(other.w, factor.y, four[3]);
    }
  }

  // Visits the thread's two neighbouring columns in each block, for its rows before `rows`.
  template <typename Visit>
  __device__ void for_each_pair(int rows, Visit visit) const {
#pragma unroll
    for (int own = 0; own < kOwnRows; ++own) {
      if (row_of(own) >= rows) return;
      char* const target = notes_.target[row_of(own)];
#pragma unroll
      for (int block = 0; block < kColumnBlocks; ++block) {
        visit(target, block, float2{out[block][at(own, 0)], out[block][at(own, 1)]});
      }
    }
  }

  RowNotes<N>& notes_;
  float4 terms_[N / 8];          // of the thread's two rows among each eight
  float reference_ = kNoLogit;   // of the row that the thread keeps
  float totals_[kOwnRows] = {};  // the sums of the thread's own probabilities
};

}  // namespace ebbtide::attention
