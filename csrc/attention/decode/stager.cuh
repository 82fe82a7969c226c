// Brings a work's queries into shared memory as fp16.
//
// A warp copies a few rows at a time to where they will end up, and converts them there.
// Neighbouring lanes copy the same row, to read whole sectors, but convert different rows, to use
// every bank.
#pragma once

#include "attention/decode/shared.cuh"
#include "attention/gain.cuh"

namespace ebbtide::attention {

template <int D, int N>
class QueryStager {
 public:
  __device__ QueryStager(const Params& p, Queries<D, N>& queries) : p_(p), queries_(queries) {}

  // The calling warp is number `warp` of `warps`.
  __device__ void stage(const Work& work, int warp, int warps) {
#pragma unroll 1
    for (int first = warp * kRows; first < N; first += warps * kRows) {
      copy(work.rows, first + lane() / kRowLanes);
    }
    ptx::wait_for_copies();
    __syncwarp();
#pragma unroll 1
    for (int row = warp * kRows + lane() % kRows; row < N; row += warps * kRows) {
      const Gain gain = p_.q.dtype == DType::kBFloat16 ? Gain::for_largest(largest(row)) : Gain{};
      convert(row, gain, work.logit_scale < 0 ? 0x80008000u : 0);
      if (first_panel() > 0) continue;
      queries_.to_logit[row] = fmaxf(fabsf(work.logit_scale) * gain.inverse(), 0x1p-126f);
      queries_.seen[row] = keys_seen(p_, work.rows, row, row);
    }
    wgmma::fence_shared_stores();
  }

 private:
  // Few rows are spread over many warps, as far as each lane still has a panel.
  static constexpr int kRows = greater(N <= 16 ? 2 : N <= 32 ? 4 : 8, kWarpSize / (D / 16));
  static constexpr int kRowLanes = kWarpSize / kRows, kOwnPanels = D / 16 / kRowLanes;

  __device__ static int lane() { return threadIdx.x % kWarpSize; }
  __device__ static int first_panel() { return lane() / kRows; }
  __device__ Panel<N>& own_panel(int i) const {
    return queries_.panels[first_panel() + kRowLanes * i];
  }

  // Rows past the end become zeros. A panel of e4m3 fills only the first of its row's two chunks.
  __device__ void copy(const Rows& rows, int row) {
    const bool wanted = row < rows.count, is_wide = p_.q.dtype != DType::kFloat8;
    const Row query(p_, rows, wanted ? row : 0);
    const int first = lane() % kRowLanes;
    const uint4* source = reinterpret_cast<const uint4*>(p_.q.at(query.token, query.head)) + first;
    if (is_wide) {
#pragma unroll
      for (int i = 0; i < D / 8; i += kRowLanes) {
        ptx::copy_async(&queries_.panels[first / 2 + i / 2].chunk(row, first % 2), source + i,
                        wanted);
      }
    } else {
#pragma unroll
      for (int i = 0; i < D / 16; i += kRowLanes) {
        ptx::copy_async(&queries_.panels[first + i].chunk(row, 0), source + i, wanted);
      }
    }
  }

  // The largest magnitude in a row of bf16.
  __device__ float largest(int row) const {
    constexpr auto larger = larger_magnitudes<__nv_bfloat16>;
    uint32_t pair = 0;
#pragma unroll
    for (int i = 0; i < 2 * kOwnPanels; ++i) {
      const uint4 words = own_panel(i / 2).chunk(row, i % 2);
      pair = larger(pair, larger(larger(words.x, words.y), larger(words.z, words.w)));
    }
    float top = larger_half<__nv_bfloat16>(pair);
#pragma unroll
    for (int mask = kRows; mask < kWarpSize; mask *= 2) {
      top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, mask));
    }
    return top;
  }

  __device__ void convert(int row, Gain gain, uint32_t signs) {
#pragma unroll
    for (int i = 0; i < kOwnPanels; ++i) {
      uint4 &low = own_panel(i).chunk(row, 0), &high = own_panel(i).chunk(row, 1);
      const uint4 first = low;
      uint2 fours[4];
      if (p_.q.dtype == DType::kFloat8) {
        fours[0] = widen_e4m3(first.x), fours[1] = widen_e4m3(first.y);
        fours[2] = widen_e4m3(first.z), fours[3] = widen_e4m3(first.w);
      } else {
        const uint4 second = high;
        fours[0] = {first.x, first.y}, fours[1] = {first.z, first.w};
        fours[2] = {second.x, second.y}, fours[3] = {second.z, second.w};
      }
      if (p_.q.dtype == DType::kBFloat16) {
#pragma unroll
        for (uint2& four : fours) four = {as_fp16(four.x, gain), as_fp16(four.y, gain)};
      }
#pragma unroll
      for (uint2& four : fours) four = {four.x ^ signs, four.y ^ signs};
      low = {fours[0].x, fours[1].x, fours[2].x, fours[3].x};
      high = {fours[0].y, fours[1].y, fours[2].y, fours[3].y};
    }
  }

  __device__ static uint32_t as_fp16(uint32_t bf16_pair, Gain gain) {
    float values[2];
    gain.apply<__nv_bfloat16>(bf16_pair, values);
    return pack<__half>(values);
  }

  const Params& p_;
  Queries<D, N>& queries_;
};

}  // namespace ebbtide::attention
