// The scan's products, for each type of input.
//
// A state or a weight can be far outside fp16's range. So with fp16 inputs the products are tf32's,
// which has fp16's precision and bf16's range.
#pragma once

#include "common/arch.h"
#include "common/mma.cuh"
#include "common/packed.cuh"
#include "common/ptx.cuh"

namespace ebbtide::mamba::prefill {

// A lane's part of 16 x 16 sums, as two tiles of 8 columns. In lane 4 g + c, element 2 r + e of a
// tile is at row g + 8 r and column 2 c + e.
using Square = float[2][4];

// Whether the scan's large products are a warpgroup's.
template <typename T>
constexpr bool kMultipliesTogether = kHasWarpgroupMma && std::is_same_v<T, __nv_bfloat16>;

template <typename T>
struct Operands;

template <>
struct Operands<__nv_bfloat16> {
  using T = __nv_bfloat16;

  // A square as the right operand of two products, one for each 8 of its rows.
  struct alignas(16) Weights {
    uint2 rows[2];

    __device__ static Weights of(const Square& square) {
      return {{{pack<T>(square[0]), pack<T>(square[1])},
               {pack<T>(square[0] + 2), pack<T>(square[1] + 2)}}};
    }
  };

  // A square as the left operand.
  struct Left {
    uint32_t words[4];

    __device__ void set(const Square& square) {
#pragma unroll
      for (int i = 0; i < 4; ++i) words[i] = pack<T>(square[i / 2] + i % 2 * 2);
    }

    __device__ void multiply(float (&sums)[4], uint2 right) const {
      ptx::mma_bf16(sums, words, right);
    }
  };

  __device__ static void multiply(float (&sums)[4], const uint32_t (&left)[4], uint2 right) {
    ptx::mma_bf16(sums, left, right);
  }
};

template <>
struct Operands<__half> {
  struct Weights {
    float4 rows[2];

    __device__ static Weights of(const Square& square) {
      const auto row = [&](int first) -> float4 {
        return {ptx::round_to_tf32(square[0][first]), ptx::round_to_tf32(square[0][first + 1]),
                ptx::round_to_tf32(square[1][first]), ptx::round_to_tf32(square[1][first + 1])};
      };
      return {{row(0), row(2)}};
    }
  };

  // In a tf32 fragment, lane c of a quad has columns c and c + 4. Both operands put their columns
  // 2 c and 2 c + 1 there, which changes only the order of the sum.
  struct Left {
    float tiles[2][4];

    __device__ void set(const Square& square) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        tiles[i / 4][i % 4] = ptx::round_to_tf32(square[i / 4][i % 2 * 2 + i / 2 % 2]);
      }
    }

    __device__ void multiply(float (&sums)[4], float4 right) const {
      ptx::mma_tf32(sums, tiles[0], {right.x, right.y});
      ptx::mma_tf32(sums, tiles[1], {right.z, right.w});
    }

    __device__ void multiply(float (&sums)[4], uint2 right) const {
      float wide[4];
      unpack<__half>(right.x, wide), unpack<__half>(right.y, wide + 2);
      multiply(sums, float4{wide[0], wide[1], wide[2], wide[3]});
    }
  };

  __device__ static void multiply(float (&sums)[4], const uint32_t (&left)[4], uint2 right) {
    ptx::mma_f16(sums, left, right);
  }
};

}  // namespace ebbtide::mamba::prefill
