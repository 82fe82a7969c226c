// The inverse of I - N, where N is strictly lower triangular, in fp16.
//
// It is found by block substitution. A series in powers of N would overflow on repeated keys.
#pragma once

#include "delta/prefill/chunk/fragments.cuh"

namespace ebbtide::delta::chunk {

// sums + x y for two pairs of 8 x 8 matrices at once. The words of y are transposed.
__device__ inline uint2 product_of_pairs(uint2 x, uint2 y, uint2 sums = {}) {
  return ptx::mma_f16_rounded(sums, {x.x, 0, 0, x.y}, y);
}

// Whether an entry is in the lower left block that merges two neighbouring diagonal blocks of
// `size` into one of twice the size.
__device__ inline bool in_off_diagonal_block(int size, int row, int column) {
  return row > column && (row ^ column) / size == 1;
}

// Inverts I - N for one 16 x 16 block, reading only the entries of `n` below the diagonal. Each
// round takes the inverses D of the diagonal blocks, and doubles their size by adding D N D.
__device__ inline void invert_block(Fragment& inverse, const Fragment& n, int lane = lane_index()) {
  constexpr uint32_t kOnes = 0x3c003c00;
  const uint32_t identity =
      kOnes & mask_where([](int row, int column) { return row == column; }, lane);
  const uint32_t pairs =
      mask_where([](int row, int column) { return in_off_diagonal_block(1, row, column); }, lane);
  const uint2 transposed = {ptx::transposed(n[0]), ptx::transposed(n[3])};
  uint2 d = {identity | (n[0] & pairs), identity | (n[3] & pairs)};
#pragma unroll
  for (int size = 2; size < 8; size *= 2) {
    const uint32_t wanted = mask_where(
        [&](int column, int row) { return in_off_diagonal_block(size, row, column); }, lane);
    const uint2 left = product_of_pairs(d, {transposed.x & wanted, transposed.y & wanted});
    d = product_of_pairs(left, {ptx::transposed(d.x), ptx::transposed(d.y)}, d);
  }
  const uint2 left = product_of_pairs({d.y, 0}, {ptx::transposed(n[1]), 0});
  const uint2 corner = product_of_pairs(left, {ptx::transposed(d.x), 0});
  inverse[0] = d.x, inverse[1] = corner.x, inverse[2] = 0, inverse[3] = d.y;
}

// Whether any lane has an entry in these blocks that isn't finite, or is close to overflowing.
template <typename... Fragments>
__device__ inline bool has_overflowed(const Fragments&... blocks) {
  __half2 sizes{};
#pragma unroll
  for (int i = 0; i < 4; ++i) ((sizes = __hadd2(sizes, magnitudes(blocks[i]))), ...);
  return __any_sync(kAllLanes, !__hble2(sizes, __float2half2_rn(65504.f)));
}

// sums += a b, where b comes from load_as_b_operand().
__device__ inline void add_product(Fragment& sums, const Fragment& a, const Fragment& b) {
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    const uint2 half = ptx::mma_f16_rounded({sums[i], sums[i + 1]}, a, {b[i], b[i + 1]});
    sums[i] = half.x, sums[i + 1] = half.y;
  }
}

// One warp completes the inverse in place. The matrix starts with N's blocks below its diagonal,
// and the inverted diagonal blocks D on it. Block (r, j) of the inverse is the sum over m > j of
// inverse[r, m] N[m, j], times D[j]. All rows advance together, which keeps the chain of dependent
// MMAs short.
//
// Returns whether it overflowed. Checking the first column is enough, since every block is a factor
// of one there.
template <int Blocks, typename Matrix>
__device__ inline bool complete_inverse(Matrix& matrix) {
  static_assert(Blocks == 4);
  Fragment inverse[Blocks][Blocks] = {}, factor;
#pragma unroll
  for (int m = Blocks - 1; m > 0; --m) {
    matrix.at(m, m).load(inverse[m][m]);
#pragma unroll
    for (int j = m - 1; j >= 0; --j) {
      matrix.at(m, j).load_as_b_operand(factor);
#pragma unroll
      for (int r = m; r < Blocks; ++r) add_product(inverse[r][j], inverse[r][m], factor);
    }
    matrix.at(m - 1, m - 1).load_as_b_operand(factor);
    __syncwarp();
#pragma unroll
    for (int r = m; r < Blocks; ++r) {
      Fragment& block = inverse[r][m - 1];
      const Fragment sum = {block[0], block[1], block[2], block[3]};
      block[0] = block[1] = block[2] = block[3] = 0;
      add_product(block, sum, factor);
      matrix.at(r, m - 1).store(block);
    }
  }
  return has_overflowed(inverse[1][0], inverse[2][0], inverse[3][0]);
}

}  // namespace ebbtide::delta::chunk
