// Stochastic rounding of a state to 16 bits.
#pragma once

#include "common/packed.cuh"
#include "common/ptx.cuh"
#include "common/step.h"

namespace ebbtide {

// Philox4x32, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011).
__device__ inline uint4 random_bits(const Rounding& rounding, uint4 counter) {
  constexpr uint32_t kMultipliers[] = {0xd2511f53, 0xcd9e8d57};
  constexpr uint32_t kKeySteps[] = {0x9e3779b9, 0xbb67ae85};
  const uint64_t seed = *rounding.seed;
  uint32_t low = seed, high = seed >> 32;
#pragma unroll 1
  for (int round = 0; round < rounding.rounds; ++round) {
    const uint64_t x = uint64_t{kMultipliers[0]} * counter.x;
    const uint64_t z = uint64_t{kMultipliers[1]} * counter.z;
    counter = {static_cast<uint32_t>(z >> 32) ^ counter.y ^ low, static_cast<uint32_t>(z),
               static_cast<uint32_t>(x >> 32) ^ counter.w ^ high, static_cast<uint32_t>(x)};
    low += kKeySteps[0], high += kKeySteps[1];
  }
  return counter;
}

// Stochastic rounding without cvt.rs: adds a random fraction of T's ulp, away from zero, and
// truncates. Unlike adding to the mantissa's bits, this is unbiased for fp16's subnormals too.
template <typename T>
__device__ inline uint32_t emulate_rounding(float value, uint32_t random16) {
  constexpr bool kHalf = std::is_same_v<T, __half>;
  constexpr float kSmallestNormal = kHalf ? 0x1p-14f : 0x1p-126f;
  constexpr float kStep = (kHalf ? 0x1p-10f : 0x1p-7f) * 0x1p-16f;
  const float binade = fmaxf(__uint_as_float(__float_as_uint(value) & 0x7f800000), kSmallestNormal);
  const float moved = __fmaf_rz(copysignf(binade, value), fmaf(random16, kStep, kStep / 2), value);
  if constexpr (kHalf) {
    return __half_as_ushort(__float2half_rz(moved));
  } else {
    return __float_as_uint(moved) >> 16;
  }
}

// As pack(), with 16 random bits for each value.
template <typename T>
__device__ inline uint32_t pack_stochastically(const float* values, uint32_t random) {
  if constexpr (kHasRoundingInstruction) {
    return ptx::round_stochastically<T>(values[0], values[1], random);
  } else {
    return emulate_rounding<T>(values[0], random & 0xffff) |
           emulate_rounding<T>(values[1], random >> 16) << 16;
  }
}

}  // namespace ebbtide
