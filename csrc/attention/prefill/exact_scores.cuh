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

// The limits of both tests, in log2 units. Below them, the error is less than that of rounding the
// probabilities to e4m3.
constexpr float kLargeLogit = 48, kLargeProduct = 64;

// The lane's largest magnitude in the last few of a tile's keys that are in `kept`. A bias is in
// every key, however it rotates, so a few show it.
template <typename KeyTile>
__device__ float largest_in_sample(const KeyTile& tile, Range kept) {
  constexpr int kRowLanes = KeyTile::kBlocks * KeyTile::kBlockChunks;
  const int lane = threadIdx.x % kWarpSize;
  const int key = min(kept.end, KeyTile::kHeight) - 1 - lane / kRowLanes;
  uint4 words{};
  if (key >= max(kept.begin, 0)) {
    words = *reinterpret_cast<const uint4*>(tile.bytes + KeyTile::offset(key, lane % kRowLanes));
  }
  uint32_t pair = 0;
  for (const uint32_t word : {words.x, words.y, words.z, words.w}) {
    const uint2 halves = widen_e4m3(word);
    pair = larger_magnitudes<__half>(pair, larger_magnitudes<__half>(halves.x, halves.y));
  }
  return larger_half<__half>(pair);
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
