// Online softmax for the consumer warpgroup's rows.
//
// Every warp has some keys of every row, so a row's reference is in shared memory. It is raised
// only when a probability would outgrow fp16, and so most tiles need no reduction but a vote. One
// thread, the row's keeper, holds its sum and moves its reference.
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

  __device__ static void to_logits(Scores& scores, const Queries<D, N>& queries) {
    scale_rows(scores, queries.to_logit);
  }

  // Applies the softcap and the mask.
  __device__ static void mask(const Params& p, Scores& logits, const Queries<D, N>& queries,
                              int first_key) {
    if (p.softcap > 0) {
#pragma unroll
      for (int i = 0; i < kKeyBlocks * N / 2; ++i) {
        float& logit = logits[i / (N / 2)][i % (N / 2)];
        logit = soft_capped(p, logit);
      }
    }
    const int key = first_key + 16 * consumer_warp() + lane() / 4;
#pragma unroll
    for (int own = 0; own < kOwnRows; ++own) {
      const Range seen = queries.seen[row_of(own)];
#pragma unroll
      for (int i = 0; i < 2 * kKeyBlocks; ++i) {
        if (!seen.holds(key + i / 2 * 64 + i % 2 * 8)) logits[i / 2][at(own, i % 2)] = -INFINITY;
      }
    }
  }

  // Writes a tile's probabilities, after a barrier that shows the previous ones to have been read.
  __device__ void update(const Scores& logits, bool is_first, Probabilities& probabilities) {
    if (is_first || ptx::any_at_barrier(consumer_barrier(), wgmma::kThreads, outgrows(logits))) {
      raise_references(logits);
      if (!is_first) scale_rows(out, notes_.factor);
    }
#pragma unroll
    for (int j = 0; j < N / 8; ++j) {
      const float2 reference = pair(notes_.reference, j);
#pragma unroll
      for (int block = 0; block < kKeyBlocks; ++block) {
        float weights[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          weights[i] = ptx::exp2(logits[block][4 * j + i] - (i % 2 ? reference.y : reference.x));
        }
        ptx::store_two_transposed(probabilities[4 * block + consumer_warp()].chunks[j],
                                  {pack<__half>(weights), pack<__half>(weights + 2)});
      }
    }
  }

  // Each warp sums 16 rows, by their product with ones.
  __device__ void add_to_sums(Probabilities& probabilities) {
    constexpr uint32_t kOnes = 0x3c003c00;
    if (16 * consumer_warp() >= N) return;
    const int row = min(16 * consumer_warp() + lane() % 16, N - 1);
#pragma unroll
    for (Panel<N>& panel : probabilities) {
      uint32_t words[4];
      ptx::load_matrices(words, ptx::shared_address(&panel.chunk(row, lane() / 16)));
      ptx::mma_f16(sums_, words, {kOnes, kOnes});
    }
  }

  __device__ void hand_over(Handover<D, N>& handover) const {
    if (kept_row() < N) handover.stats[kept_row()] = stats();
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
  __device__ static constexpr int at(int own, int lower) { return own / 2 * 4 + own % 2 + 2 * lower; }

  // The row that the thread keeps, or one past all rows.
  __device__ static int kept_row() {
    return lane() % 4 < 2 ? 16 * consumer_warp() + lane() / 4 + lane() % 2 * 8 : N;
  }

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
      for (int i = 0; i < 4 * Blocks; ++i) sums[i / 4][4 * j + i % 4] *= i % 2 ? factor.y : factor.x;
    }
  }

  __device__ static float own_top(const Scores& logits, int own) {
    float top = logits[0][at(own, 0)];
#pragma unroll
    for (int i = 1; i < 2 * kKeyBlocks; ++i) top = fmaxf(top, logits[i / 2][at(own, i % 2)]);
    return top;
  }

  __device__ bool outgrows(const Scores& logits) const {
    float excess = 0;
#pragma unroll
    for (int j = 0; j < N / 8; ++j) {
      const float2 reference = pair(notes_.reference, j);
      excess = fmaxf(excess, fmaxf(own_top(logits, 2 * j) - reference.x,
                                   own_top(logits, 2 * j + 1) - reference.y));
    }
    return excess > kCeiling;
  }

  // Only rows that need it are raised, so that no row's rounding depends on another.
  __device__ void raise_references(const Scores& logits) {
#pragma unroll
    for (int own = 0; own < kOwnRows; ++own) {
      float top = own_top(logits, own);
#pragma unroll
      for (int mask = 4; mask < kWarpSize; mask *= 2) {
        top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, mask));
      }
      if (lane() < 4) notes_.warp_tops[consumer_warp()][row_of(own)] = top;
    }
    synchronise_consumer();
    if (const int row = kept_row(); row < N) {
      const auto& tops = notes_.warp_tops;
      const float top = fmaxf(fmaxf(tops[0][row], tops[1][row]), fmaxf(tops[2][row], tops[3][row]));
      const float raised = top - reference_ > kCeiling ? top - kTop : reference_;
      const float shrink = ptx::exp2(reference_ - raised);
      notes_.reference[row] = reference_ = raised, notes_.factor[row] = shrink;
      sums_[0] *= shrink, sums_[2] *= shrink;
    }
    synchronise_consumer();
  }

  __device__ float2 stats() const { return {reference_, lane() % 2 ? sums_[2] : sums_[0]}; }

  __device__ static float4& own_sums(Handover<D, N>& handover, int i) {
    return handover.sums[i / (N / 8)][i % (N / 8)][threadIdx.x % wgmma::kThreads];
  }

  // A keeper works out where its row goes, and with which factors.
  __device__ void note_result(const Params& p, const Partials& partials, const Work& work,
                              const Handover<D, N>* handed) {
    const int row = kept_row();
    const float2 own = stats(), other = handed ? handed->stats[row] : float2{kNoLogit, 0};
    const float reference = fmaxf(own.x, other.x);
    const float2 weights{ptx::exp2(own.x - reference), ptx::exp2(other.x - reference)};
    const float sum = own.y * weights.x + other.y * weights.y;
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
      four[0] += other.x * factor.x, four[1] += other.y * factor.y;
      four[2] += other.z * factor.x, four[3] += other.w * factor.y;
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
  // These are right only in a keeper, and only for its row: sums_[0] or sums_[2] by the lane.
  float reference_ = kNoLogit, sums_[4] = {};
};

}  // namespace ebbtide::attention
