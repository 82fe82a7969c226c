// GDN's work on a chunk that doesn't depend on the state. A warp takes 16 rows of each matrix.
#pragma once

#include "delta/gates.cuh"
#include "delta/prefill/chunk/shared.cuh"
#include "delta/prefill/chunk/work.cuh"

namespace ebbtide::delta::chunk {

template <typename Stage>
class HeadGatePreparer {
  static constexpr int kTokens = Stage::kTokens, kBlocks = kTokens / kBlock;

 public:
  __device__ HeadGatePreparer(const Params& p, const Work<kTokens>&, int worker)
      : p_(p), barrier_(kFirstPreparer + worker), row_(warp_index() % kWarpgroupWarps) {}

  // Does all of a chunk's preparation except complete_inverse(), which invert_chunks() does.
  template <typename StageHandle>
  __device__ void prepare(const StageHandle& handle, Span span) {
    Stage& stage = handle.stage;
    Operands<kTokens>& operands = stage.operands;
    handle.wait(&StageBarriers::keys_loaded);
    if (span.count < kTokens) {
      clear_past_end(stage, span.count, threadIdx.x % wgmma::kThreads);
      wgmma::fence_shared_stores();
      sync_warpgroup();
    }

    // K K' and Q K' are taken before the L2 norm, which only scales their rows and columns.
    float kk[kTokens / 2], qk[kTokens / 2];
    RowValues q_scale{};
    wgmma::fence();
    start_product(kk, stage.k, stage.k);
    if constexpr (Stage::kOutputs) {
      start_product(qk, stage.q, stage.k);
      const RowValues squares = p_.l2_norm ? summed_squares(stage.q, row_) : RowValues{};
      q_scale = {q_scale_of(p_, squares[0]), q_scale_of(p_, squares[2])};
    }
    const RowValues log_decay = stage.log_decay.rows(row_);
    wgmma::wait_for(kk);
    if constexpr (Stage::kOutputs) wgmma::fence_operand(qk);
    const RowValues k_squares = own_diagonal(kk);
    const RowValues k_scale = {k_scale_of(p_, k_squares[0]), k_scale_of(p_, k_squares[2])};
    stage_vectors(stage, log_decay, k_scale, q_scale);
    sync_warpgroup();

    // Apply the decays. Entries above the diagonal may overflow, so they are masked bitwise.
    Fragment key_dots;
#pragma unroll
    for (int j = 0; j < kBlocks; ++j) {
      if (j > row_) continue;
      const ColumnValues earlier = stage.log_decay.columns(j),
                         scale = stage.column_scale.columns(j);
      float weight[kSums];
#pragma unroll
      for (int i = 0; i < kSums; ++i) weight[i] = ptx::exp2(log_decay[i] - earlier[i]) * scale[i];
      round_to<__half>(key_dots,
                       [&](int i) { return -k_scale[i] * weight[i] * kk[j * kSums + i]; });
      if (j < row_) operands.solve.at(row_, j).store(key_dots);
      if constexpr (Stage::kOutputs) {
        Fragment scores;
        round_to<Bf16>(scores, [&](int i) { return q_scale[i] * weight[i] * qk[j * kSums + i]; });
        if (j == row_) keep_lower_triangle(scores);
        operands.scores.at(row_, j).store(scores);
      }
    }

    Fragment inverse;
    invert_block(inverse, key_dots, lane_for_masks());
    operands.solve.at(row_, row_).store(inverse);
    operands.scores.clear_beyond_diagonal(row_);
    operands.solve.clear_beyond_diagonal(row_);
    handle.publish(&StageBarriers::multiplied);
  }

 private:
  __device__ void sync_warpgroup() const { ptx::named_barrier(barrier_, wgmma::kThreads); }

  // When a CTA takes a whole head, its preparer has no registers to spare for hoisted masks.
  __device__ static int lane_for_masks() {
    return Stage::kHalves == 2 ? opaque_lane() : lane_index();
  }

  // Starts sums = a b'.
  __device__ static void start_product(float (&sums)[kTokens / 2], const KeyTile<kTokens>& a,
                                       const KeyTile<kTokens>& b) {
#pragma unroll
    for (int step = 0; step < kKeySteps; ++step) {
      wgmma::mma_bf16(sums, channels_of(a, step), channels_of(b, step), step > 0);
    }
    wgmma::commit();
  }

  __device__ RowValues own_diagonal(const float (&sums)[kTokens / 2]) const {
    float2 first, last;
#pragma unroll
    for (int j = 0; j < kBlocks; ++j) {
      const float* block = sums + j * kSums;
      if (j == 0 || j <= row_) first = {block[0], block[1]}, last = {block[6], block[7]};
    }
    return diagonal_of(first, last);
  }

  __device__ void stage_vectors(Stage& stage, RowValues log_decay, RowValues k_scale,
                                RowValues q_scale) const {
    const float total = stage.log_decay[kTokens - 1];
    const RowValues beta = stage.beta.rows(row_);
    RowValues column, read, write, out;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float so_far = ptx::exp2(log_decay.values[i]);
      column.values[i] = beta.values[i] * k_scale.values[i];
      read.values[i] = so_far * k_scale.values[i];
      out.values[i] = so_far * q_scale.values[i];
      write.values[i] = ptx::exp2(total - log_decay.values[i]) * column.values[i];
    }
    stage.k_scale.set_rows(row_, k_scale);
    stage.column_scale.set_rows(row_, column);
    stage.operands.read_scale.set_rows(row_, read);
    stage.operands.write_scale.set_rows(row_, write);
    stage.operands.out_scale.set_rows(row_, out);
    if (threadIdx.x % wgmma::kThreads == 0) stage.decay = ptx::exp2(total);
  }

  __device__ static void keep_lower_triangle(Fragment& words) {
    const uint32_t lower =
        mask_where([](int row, int column) { return row >= column; }, lane_for_masks());
    words[0] &= lower, words[2] = 0, words[3] &= lower;
  }

  const Params& p_;
  const int barrier_, row_;
};

constexpr int kInvertingWarps = 2;

// Completes the inverse, which is a chain of small dependent MMAs. They wait on the tensor cores
// for so long that single producer warps run them, while the preparers go on to the next chunk.
template <typename Ring>
__device__ inline void invert_chunks(Ring& ring, int chunks, int warp) {
  Ring::template round_robin<kInvertingWarps>(warp, chunks, [&](int chunk) {
    const auto handle = ring[chunk];
    handle.wait_until_free();
    handle.wait(&StageBarriers::multiplied);
    auto& operands = handle.stage.operands;
    const bool overflowed = complete_inverse<Ring::Stage::kTokens / kBlock>(operands.solve);
    if (lane_index() == 0) operands.solve_overflowed = overflowed;
    handle.publish(&StageBarriers::prepared);
  });
}

}  // namespace ebbtide::delta::chunk
