// A warp's scores in true fp32, for tiles in which FP8 WGMMA's 14 bits are too few.
//
// That WGMMA's error in a logit is about 2^-11 of its largest partial sum. Two tests find large
// sums: one by a tile's largest logit, and one by the operands, for products that cancel.
#pragma once

#include "attention/gain.cuh"
#include "attention/prefill/shared.cuh"
#include "attention/rows.cuh"
#include "common/mma.cuh"

namespace ebbtide::attention {

// A thread's share of 64 rows by 128 keys. Element i is in half i / 2 % 2.
using Scores = float[kPrefillKeys / 2];

// The limits of both tests, in log2 units. Below them, the error is about that of rounding the
// probabilities to one e4m3 part, or less.
constexpr float kLargeLogit = 48, kLargeProduct = 40;

// Whether any channel's product of one key with one of the warp's rows is large. A bias is in every
// key, so one key shows it. If that key has rotated out of a row's way, so that no product is
// large, then the row lies along one channel of the pair, and nothing can cancel.
template <typename QueryTile, typename KeyTile>
__device__ bool has_large_product(const QueryTile& queries, const KeyTile& keys, int key,
                                  float2 to_logit) {
  constexpr int kChunks = KeyTile::kBlocks * KeyTile::kBlockChunks;
  const uint32_t thread = ptx::fresh_thread_index(), lane = thread % kWarpSize;
  const auto four_of = [&](const auto& tile, int row, int chunk) {
    return widen_e4m3(
        reinterpret_cast<const uint32_t*>(tile.bytes + tile.offset(row, chunk))[lane % 4]);
  };
  const auto is_large = [&](float first, float second) {
    return __any_sync(kAllLanes,
                      fmaxf(first * fabsf(to_logit.x), second * fabsf(to_logit.y)) > kLargeProduct);
  };

  // Most keys are too small for any query, which is at most 448.
  uint32_t tops[2] = {};
#pragma unroll
  for (int first = 0; first < kChunks; first += 8) {
    const uint2 four = four_of(keys, key, (first + lane / 4) % kChunks);
    tops[0] = larger_magnitudes<__half>(tops[0], larger_magnitudes<__half>(four.x, four.y));
  }
  const float top = warp_max(larger_half<__half>(tops[0]));
  if (!is_large(448 * top, 448 * top)) return false;

  // A quarter of the key keeps the products within fp16.
  tops[0] = 0;
  const auto times = [](uint32_t a, uint32_t b) {
    const __half2 product = __hmul2(reinterpret_cast<__half2&>(a), reinterpret_cast<__half2&>(b));
    return reinterpret_cast<const uint32_t&>(product);
  };
  constexpr uint32_t kQuarters = 0x34003400;
#pragma unroll 2
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    const uint2 k = four_of(keys, key, chunk);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint2 q = four_of(queries, thread / kWarpSize % 4 * 16 + lane / 4 + 8 * half, chunk);
      const uint32_t larger = larger_magnitudes<__half>(times(q.x, times(k.x, kQuarters)),
                                                        times(q.y, times(k.y, kQuarters)));
      tops[half] = larger_magnitudes<__half>(tops[half], larger);
    }
  }
  return is_large(4 * larger_half<__half>(tops[0]), 4 * larger_half<__half>(tops[1]));
}

// Looks at the last key of a work's first tile, since a sequence's first is often unlike the rest.
template <typename QueryTile, typename KeyTile>
__device__ bool may_cancel(const Work& work, const QueryTile& queries, const KeyTile& keys,
                           float2 to_logit) {
  const int key = min(work.keys.end, work.first_key + kPrefillKeys) - 1;
  return key >= max(work.keys.begin, work.first_key) &&
         has_large_product(queries, keys, key - work.first_key, to_logit);
}

template <typename QueryTile, typename KeyTile>
__device__ void multiply_exactly(Scores& scores, const QueryTile& queries, const KeyTile& keys) {
  const uint32_t thread = ptx::fresh_thread_index();
  const uint32_t lane = thread % kWarpSize, first_row = thread / kWarpSize % 4 * 16;
#pragma unroll
  for (float& score : scores) score = 0;
#pragma unroll 1
  for (int chunk = 0; chunk < KeyTile::kBlocks * KeyTile::kBlockChunks; ++chunk) {
    const char* row = queries.bytes + QueryTile::offset(first_row + lane / 4, chunk) + lane % 4 * 4;
    const Widened rows(*reinterpret_cast<const uint32_t*>(row),
                       *reinterpret_cast<const uint32_t*>(row + 8 * QueryTile::kBlockWidth));
    const uint32_t own = ptx::shared_address(&keys) + KeyTile::offset(lane, chunk);
#pragma unroll
    for (int key = 0; key < kPrefillKeys; key += kWarpSize) {
      uint32_t words[4];
      ptx::load_matrices(words, KeyTile::moved(own, key, 0));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        ptx::mma_f16(scores + key / 2 + 4 * i, rows.words, widen_e4m3(words[i]));
      }
    }
  }
}

}  // namespace ebbtide::attention
