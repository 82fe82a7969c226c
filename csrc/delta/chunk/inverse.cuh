// The inverse of I - N, where N is strictly lower triangular, in fp16 with fp32 sums.
//
// It is found by block substitution. A series in powers of N would overflow on repeated keys.
#pragma once

#include "delta/chunk/fragments.cuh"

namespace ebbtide::delta::chunk {

// x y for two pairs of 8 x 8 matrices at once. The words of y are transposed.
__device__ inline uint2 product_of_pairs(uint2 x, uint2 y) {
  float sums[4] = {};
  ptx::mma_f16(sums, {x.x, 0, 0, x.y}, y);
  return {pack<__half>(sums), pack<__half>(sums + 2)};
}

// Whether an entry joins two neighbouring diagonal blocks of this size into one of twice the size.
__device__ inline bool joins(int size, int row, int column) {
  return row > column && (row ^ column) / size == 1;
}

// Only the entries of `n` below the diagonal count. Each round takes the inverses D of the diagonal
// blocks, and doubles their size by adding D N D.
__device__ inline void invert_block(Fragment& inverse, const Fragment& n) {
  constexpr uint32_t kOnes = 0x3c003c00;
  const uint32_t identity = kOnes & mask_where([](int row, int column) { return row == column; });
  const uint32_t pairs = mask_where([](int row, int column) { return joins(1, row, column); });
  const uint2 transposed = {ptx::transposed(n[0]), ptx::transposed(n[3])};
  uint2 d = {identity | (n[0] & pairs), identity | (n[3] & pairs)};
#pragma unroll
  for (int size = 2; size < 8; size *= 2) {
    const uint32_t wanted =
        mask_where([&](int column, int row) { return joins(size, row, column); });
    const uint32_t found =
        mask_where([&](int row, int column) { return joins(size, row, column); });
    const uint2 left = product_of_pairs(d, {transposed.x & wanted, transposed.y & wanted});
    const uint2 joined = product_of_pairs(left, {ptx::transposed(d.x), ptx::transposed(d.y)});
    d.x |= joined.x & found, d.y |= joined.y & found;
  }
  const uint2 left = product_of_pairs({d.y, 0}, {ptx::transposed(n[1]), 0});
  const uint2 corner = product_of_pairs(left, {ptx::transposed(d.x), 0});
  inverse[0] = d.x, inverse[1] = corner.x, inverse[2] = 0, inverse[3] = d.y;
}

// sums += a b.
__device__ inline void add_product(float (&sums)[2][4], const Fragment& a, const Block& b) {
  Fragment words;
  b.load_as_factor(words);
  ptx::mma_f16(sums[0], a, {words[0], words[1]});
  ptx::mma_f16(sums[1], a, {words[2], words[3]});
}

// A matrix of several blocks: N's below the diagonal, and on it the inverses of its own.
template <int Blocks>
struct Substitution {
  Block blocks[Blocks * (Blocks + 1) / 2];

  __device__ Block& at(int row, int column) { return blocks[row * (row + 1) / 2 + column]; }

  // Calls take(column, sums) for each block of a row of the inverse, which starts as its
  // `diagonal`. Block j is the sum over the later m of inverse[m] N[m, j], times D[j].
  template <typename Take>
  __device__ void solve_row(int row, const Fragment& diagonal, Take take) {
    Fragment inverse[Blocks];
#pragma unroll
    for (int j = Blocks - 1; j >= 0; --j) {
      if (j > row) continue;
      float block[kSums];
      if (j == row) {
        widen<__half>(block, diagonal);
      } else {
        float before[2][4] = {}, after[2][4] = {};
#pragma unroll
        for (int m = Blocks - 1; m > j; --m) {
          if (m <= row) add_product(before, inverse[m], at(m, j));
        }
        Fragment rounded;
        round_to<__half>(rounded, [&](int i) { return before[i / 4][i % 4]; });
        add_product(after, rounded, at(j, j));
#pragma unroll
        for (int i = 0; i < kSums; ++i) block[i] = after[i / 4][i % 4];
      }
      round_to<__half>(inverse[j], [&](int i) { return block[i]; });
      take(j, block);
    }
  }
};

}  // namespace ebbtide::delta::chunk
