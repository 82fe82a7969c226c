// What either kind of consumer does with a tile's stages: start its WGMMAs, and free them.
#pragma once

#include "attention/prefill/exact_scores.cuh"

namespace ebbtide::attention {

// Probabilities in e4m3, as WGMMA's A operand.
using Probabilities = uint32_t[kPrefillKeys / 32][4];

// Starts Q K'.
template <typename QueryTile, typename KeyTile>
__device__ inline void start_scores(Scores& scores, const QueryTile& queries, const KeyTile& keys,
                                    int add) {
  using Matrix = wgmma::Matrix<KeyTile::kBlockWidth>;
  const auto q = Matrix::at(ptx::shared_address(&queries));
  const auto k = Matrix::at(ptx::shared_address(&keys));
  wgmma::fence();
  wgmma::mma_e4m3(scores, q, k, add);
#pragma unroll
  for (int chunk = 2; chunk < KeyTile::kBlocks * KeyTile::kBlockChunks; chunk += 2) {
    wgmma::mma_e4m3(scores, q + QueryTile::offset(0, chunk), k + KeyTile::offset(0, chunk), 1);
  }
  wgmma::commit();
}

// Starts P V for the rows of the transposed V from 2 * `first` on.
template <int Count, typename TransposedTile>
__device__ inline void start_values(float (&product)[Count], const Probabilities& probabilities,
                                    const TransposedTile& values, int first, int add) {
  const auto v =
      wgmma::Matrix<kPrefillKeys>::at(ptx::shared_address(&values)) + 2 * first * kPrefillKeys;
  wgmma::fence();
  wgmma::mma_e4m3(product, probabilities[0], v, add);
#pragma unroll
  for (int i = 1; i < kPrefillKeys / 32; ++i) {
    wgmma::mma_e4m3(product, probabilities[i], v + 32 * i, 1);
  }
  wgmma::commit();
}

// Each warp frees a stage once.
template <int Stages>
__device__ inline void free_stage(Pipeline<Stages>& ring, uint32_t n) {
  if (threadIdx.x % kWarpSize == 0) ring.free(n);
}

}  // namespace ebbtide::attention
