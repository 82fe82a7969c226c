// A warp's 16 x 16 blocks, in the layout of the tensor cores' operands and accumulators.
//
// With r = lane / 4 and c = lane % 4 * 2, a lane holds the pairs of columns that start at (r, c),
// (r + 8, c), (r, c + 8) and (r + 8, c + 8): as four words of 16-bit values, or as eight floats.
#pragma once

#include "common/mma.cuh"
#include "common/numeric.cuh"
#include "common/packed.cuh"
#include "common/swizzled_tile.cuh"
#include "delta/prefill/chunk/geometry.h"

namespace ebbtide::delta::chunk {

using Bf16 = __nv_bfloat16;
using Fragment = uint32_t[4];

constexpr int kSums = 8;  // accumulator values that a lane holds of a block
constexpr int kKeySteps = kHeadDim / kBlock;

template <int Tokens>
using KeyTile = SwizzledTile<Tokens, kHeadDim * sizeof(Bf16)>;
template <int Tokens>
using ValueTile = SwizzledTile<Tokens, kHalfDim * sizeof(Bf16)>;
constexpr int kRowBytes =
    // The width of a TMA box, and of a swizzled block of any tile.
    ValueTile<kBlock>::kBlockWidth;

// A chunk's tokens in a tile, which may hold others too.
template <typename Tile>
struct Rows {
  Tile& tile;
  int first = 0;
};

__device__ inline int lane_index() { return threadIdx.x % kWarpSize; }
__device__ inline int row_of(int sum) { return lane_index() / 4 + sum / 2 % 2 * 8; }
__device__ inline int column_of(int sum) { return lane_index() % 4 * 2 + sum % 2 + sum / 4 * 8; }

// Values for a lane's two rows, and for its four columns.
struct RowValues {
  float values[2];
  __device__ float operator[](int sum) const { return values[sum / 2 % 2]; }
};

struct alignas(16) ColumnValues {
  float values[4];
  __device__ float operator[](int sum) const { return values[sum / 4 * 2 + sum % 2]; }
};

// A vector in shared memory, ordered so that a lane gets its columns of a block in one load.
template <int Length>
class Vector {
 public:
  __device__ float& operator[](unsigned i) {
    return columns_[i / kBlock][i % 8 / 2].values[i / 8 % 2 * 2 + i % 2];
  }
  __device__ ColumnValues columns(int block) const { return columns_[block][threadIdx.x % 4]; }

  __device__ RowValues rows(int block) {
    return {(*this)[block * kBlock + row_of(0)], (*this)[block * kBlock + row_of(2)]};
  }

  __device__ void set_rows(int block, RowValues rows) {
    if (threadIdx.x % 4 != 0) return;
    (*this)[block * kBlock + row_of(0)] = rows[0], (*this)[block * kBlock + row_of(2)] = rows[2];
  }

 private:
  ColumnValues columns_[Length / kBlock][4];
};

// Rounds value(i), for each of a lane's accumulator values, into an MMA operand.
template <typename T, typename Value>
__device__ inline void round_to(Fragment& words, Value value) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float pair[2] = {value(2 * i), value(2 * i + 1)};
    words[i] = pack<T>(pair);
  }
}

template <typename T>
__device__ inline void widen(float (&sums)[kSums], const Fragment& words) {
#pragma unroll
  for (int i = 0; i < 4; ++i) unpack<T>(words[i], sums + 2 * i);
}

// A mask for a lane's word of an 8 x 8 matrix, with the elements for which kept(row, column) holds.
template <typename Kept>
__device__ inline uint32_t mask_where(Kept kept, int lane = lane_index()) {
  const int row = lane / 4, column = lane % 4 * 2;
  return (kept(row, column) ? 0xffffu : 0) | (kept(row, column + 1) ? 0xffff0000u : 0);
}

// The lane's index, hidden from the compiler. It would otherwise hoist the masks that depend on it
// out of loops, and spill them.
__device__ inline int opaque_lane() {
  int lane = lane_index();
  asm volatile("" : "+r"(lane));
  return lane;
}

// The absolute values of a word's two fp16 values.
__device__ inline __half2 magnitudes(uint32_t word) {
  return __habs2(reinterpret_cast<const __half2&>(word));
}

// The strictly lower triangle of a block, in shared memory. It takes half of a Block's space.
class StrictTriangle {
  __device__ static uint32_t below_diagonal() {
    return mask_where([](int row, int column) { return row > column; }, opaque_lane());
  }

 public:
  __device__ void store(const Fragment& words) {
    const uint32_t below = below_diagonal();
    lanes_[lane_index()] = {(words[0] & below) | ptx::transposed(words[3] & below), words[1]};
  }

  __device__ void load(Fragment& words) const {
    const auto [diagonals, corner] = lanes_[lane_index()];
    words[0] = diagonals & below_diagonal(), words[1] = corner;
    words[2] = 0, words[3] = ptx::transposed(diagonals) & below_diagonal();
  }

 private:
  uint2 lanes_[kWarpSize];
};

// A block in shared memory, which is also 16 rows of a wgmma::Panel.
struct alignas(128) Block {
  char bytes[kBlock * kBlock * 2];

  __device__ void store(const Fragment& words) { ptx::store_matrices(lane_address(), words); }

  __device__ void load(Fragment& words) const { ptx::load_matrices(words, lane_address()); }

  // Loads the block as an MMA's B operand: two words for the first 8 columns, and two for the rest.
  __device__ void load_as_b_operand(Fragment& words) const {
    ptx::load_matrices_transposed(words, lane_address());
  }

 private:
  __device__ uint32_t lane_address() const {
    const int lane = lane_index();
    return ptx::shared_address(bytes) + lane / 8 % 2 * 256 + lane / 16 * 128 + lane % 8 * 16;
  }
};

// Loads the 16 tokens of `block`, at the 16 channels from 16 * step on.
template <int Tokens>
__device__ inline void load_rows(Fragment& words, const KeyTile<Tokens>& tile, int block,
                                 int step) {
  const uint32_t first = tile.offset(block * kBlock + lane_index() % 16, lane_index() / 16);
  ptx::load_matrices(words, tile.moved(ptx::shared_address(&tile) + first, 0, 2 * step));
}

// sums += a b', for two blocks of rows.
__device__ inline void add_product_of_rows(float (&sums)[2][4], const Fragment& a,
                                           const Fragment& b) {
  ptx::mma_bf16(sums[0], a, {b[0], b[2]});
  ptx::mma_bf16(sums[1], a, {b[1], b[3]});
}

// A block's diagonal, given the lane's first two and last two accumulator values.
__device__ inline RowValues diagonal_of(float2 first, float2 last) {
  const int row = row_of(0), holder = 4 * row + row / 2;
  return {__shfl_sync(kAllLanes, row % 2 ? first.y : first.x, holder),
          __shfl_sync(kAllLanes, row % 2 ? last.y : last.x, holder)};
}

template <typename Tile>
__device__ inline RowValues squared_norms(Rows<Tile> block) {
  float sums[2][4] = {};
#pragma unroll
  for (int step = 0; step < kKeySteps; ++step) {
    Fragment rows;
    load_rows(rows, block.tile, block.first / kBlock, step);
    add_product_of_rows(sums, rows, rows);
  }
  return diagonal_of({sums[0][0], sums[0][1]}, {sums[1][2], sums[1][3]});
}

// As squared_norms(), but without the tensor cores, for a warp that has WGMMAs in flight.
template <int Tokens>
__device__ inline RowValues summed_squares(const KeyTile<Tokens>& tile, int block) {
  float sums[2] = {};
#pragma unroll
  for (int step = 0; step < kKeySteps; ++step) {
    Fragment rows;
    float values[kSums];
    load_rows(rows, tile, block, step);
    widen<Bf16>(values, rows);
#pragma unroll
    for (int i = 0; i < kSums; ++i) sums[i / 2 % 2] += values[i] * values[i];
  }
  return {warp_reduce_sum<4>(sums[0]), warp_reduce_sum<4>(sums[1])};
}

}  // namespace ebbtide::delta::chunk
