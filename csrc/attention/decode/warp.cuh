// One warp's query rows against 16 keys at a time, with mma.sync.
//
// K and V are widened to fp16, which is exact, so the sums are true fp32 and the probabilities keep
// 11 bits. Keys lie along the MMA's M = 16 and query rows along its N = 8, so a warp's rows come in
// one or two "halves" of eight. A lane holds rows 2t and 2t + 1 of each half, where t is lane % 4.
#pragma once

#include "attention/decode/shared.cuh"
#include "attention/queries.cuh"
#include "common/mma.cuh"

namespace ebbtide::attention {

constexpr int kChunkKeys = 16;

template <int D>
class DecodeWarp {
  using KeyTile = DecodeKeys<D>;
  static constexpr int kSteps = D / 16;
  // Exponents of two. A rescale sets the largest probability to 2^kTop, and the next one comes when
  // a probability would exceed 2^kCeiling.
  static constexpr float kTop = 7, kCeiling = 15;

 public:
  static constexpr int kHalves = warp_rows(D) / 8;

  __device__ DecodeWarp(const Params& p, const Work& work, int first_row, Stage<D>& stage) {
    const int lane = threadIdx.x % kWarpSize;
    float to_logit[kHalves];
    read_queries<D>(
        p, work, first_row + lane / 4, to_logit,
        [&](int row) {
          return [&stage, row](auto& words, int byte) {
            using Words = std::conditional_t<sizeof(words) == 8, uint2, uint32_t>;
            const Words loaded = *reinterpret_cast<const Words*>(stage.query(row, byte));
            memcpy(words, &loaded, sizeof(words));
          };
        },
        [&](int half, int step, float4 v) {
          const float values[4] = {v.x, v.y, v.z, v.w};
          q_[half][step] = {pack<__half>(values), pack<__half>(values + 2)};
        });
#pragma unroll
    for (int i = 0; i < 2 * kHalves; ++i) {
      const int own = lane % 4 * 2 + i % 2, row = first_row + i / 2 * 8 + own;
      rows_[i / 2][i % 2] = {kNoLogit, __shfl_sync(kAllLanes, to_logit[i / 2], 4 * own),
                             keys_seen(p, work.rows, row, row)};
    }
  }

  // `k` is the lane's address for ldmatrix in the chunk. Unless `Masked`, every row sees every key
  // and there is no softcap. Only the values of keys in `kept` are used.
  template <bool Masked>
  __device__ void attend(const Params& p, uint32_t k, int first_key, Range kept) {
    float logits[2][kHalves][4] = {};  // two independent chains of MMAs
#pragma unroll
    for (int step = 0; step < kSteps; step += 2) {
      uint32_t words[4];
      ptx::load_matrices(words, KeyTile::moved(k, 0, step));
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const Widened keys(words[2 * i], words[2 * i + 1]);
#pragma unroll
        for (int half = 0; half < kHalves; ++half) {
          ptx::mma_f16(logits[i][half], keys.words, q_[half][step + i]);
        }
      }
    }
    uint2 weights[kHalves];
    softmax<Masked>(p, logits, first_key + threadIdx.x % kWarpSize / 4, weights);

#pragma unroll
    for (int step = 0; step < kSteps; step += 2) {
      uint32_t words[4];
      ptx::load_matrices_transposed(words, KeyTile::moved(k, 0, step) + sizeof(KeyTile));
#pragma unroll
      for (int i = 0; i < 4 && Masked; ++i) words[i] &= mask_of_pair(kept, first_key + i % 2 * 8);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const Widened values(column_of_pairs(words[2 * i], words[2 * i + 1], false),
                             column_of_pairs(words[2 * i], words[2 * i + 1], true));
#pragma unroll
        for (int half = 0; half < kHalves; ++half) {
          ptx::mma_f16(out_[half][step + i], values.words, weights[half]);
        }
      }
    }
    constexpr uint32_t kOnes = 0x3c003c00;
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      ptx::mma_f16(sums_[half], {kOnes, kOnes, kOnes, kOnes}, weights[half]);
    }
  }

  // The softmax reference and sum of the lane's first or second row.
  __device__ float2 stats(int half, int own) const {
    return {rows_[half][own].reference, sums_[half][own]};
  }

  // Two of that row's outputs: columns lane / 4 * 2 and the next, of the 16 in `step`.
  __device__ float2 columns(int half, int own, int step) const {
    return {out_[half][step][own], out_[half][step][own + 2]};
  }

 private:
  // The MMA's A operand in fp16, from the lane's e4m3 bytes of its upper and lower eight rows.
  struct Widened {
    uint32_t words[4];

    __device__ Widened(uint32_t upper, uint32_t lower) {
      const uint2 a = widen_e4m3(upper), b = widen_e4m3(lower);
      words[0] = a.x, words[1] = b.x, words[2] = a.y, words[3] = b.y;
    }
  };

  struct RowState {
    float reference, to_logit;
    Range seen;
  };

  template <bool Masked>
  __device__ void softmax(const Params& p, const float (&products)[2][kHalves][4], int key,
                          uint2 (&weights)[kHalves]) {
    float logits[kHalves][4], excess = kNoLogit;
#pragma unroll
    for (int i = 0; i < 4 * kHalves; ++i) {
      const RowState& row = rows_[i / 4][i % 2];
      float& logit = logits[i / 4][i % 4];
      logit = (products[0][i / 4][i % 4] + products[1][i / 4][i % 4]) * row.to_logit;
      if (Masked && p.softcap > 0) logit = soft_capped(p, logit);
      if (Masked && !row.seen.holds(key + i / 2 % 2 * 8)) logit = -INFINITY;
      excess = fmaxf(excess, logit - row.reference);
    }
    if (__any_sync(kAllLanes, excess > kCeiling)) {
#pragma unroll
      for (int i = 0; i < 2 * kHalves; ++i) {
        rescale(i / 2, i % 2, fmaxf(logits[i / 2][i % 2], logits[i / 2][i % 2 + 2]));
      }
    }
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      float weight[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        weight[i] = ptx::exp2(logits[half][i] - rows_[half][i % 2].reference);
      weights[half] = {ptx::transposed(pack<__half>(weight)),
                       ptx::transposed(pack<__half>(weight + 2))};
    }
  }

  __device__ void rescale(int half, int own, float top) {
#pragma unroll
    for (int mask = 4; mask < kWarpSize; mask *= 2) {
      top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, mask));
    }
    float& reference = rows_[half][own].reference;
    const float raised = fmaxf(reference, top - kTop), shrink = ptx::exp2(reference - raised);
    reference = raised;
    sums_[half][own] *= shrink;
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) out_[half][i / 2][own + i % 2 * 2] *= shrink;
  }

  uint2 q_[kHalves][kSteps];
  float out_[kHalves][kSteps][4] = {};
  float sums_[kHalves][4] = {};
  RowState rows_[kHalves][2];
};

}  // namespace ebbtide::attention
