// An fp32 checkpoint as two planes of fp16, in the bytes of the plain one.
//
// Each column is multiplied by a power of two that fills fp16's range. The high plane holds that
// value rounded, and the low plane what is left, so the two keep 22 bits. A step reads only the
// high one. The column's exponent is a byte in the log, and 0 there means that the tile is plain.
//
// A tile's high plane comes before its low one. Each holds the tile's fragments in turn, lane by
// lane, so that a warp's accesses are dense.
#pragma once

#include "common/mma.cuh"
#include "state_log/tile.cuh"

namespace ebbtide::log {

// Stands for a state's type where the log splits its checkpoints.
struct Split {
  uint16_t high, low;
};

// The power of two that brings some values' largest magnitude to between 2^14 and 2^15.
struct HalfGain {
  uint32_t exponent;  // that magnitude's, biased, within the range in which both factors are normal

  __device__ static HalfGain for_largest(float magnitude) {
    return {min(max(__float_as_uint(magnitude) >> 23, 15u), 254u)};
  }

  __device__ float value() const { return __uint_as_float((268 - exponent) << 23); }
  __device__ float inverse() const { return __uint_as_float((exponent - 14) << 23); }
};

// The gains of a quad's two columns.
struct ColumnGains {
  HalfGain of[2];

  __device__ static ColumnGains for_largest(float2 magnitudes) {
    return {{HalfGain::for_largest(magnitudes.x), HalfGain::for_largest(magnitudes.y)}};
  }

  __device__ static ColumnGains read(const uint8_t* tile_exponents) {
    const uint32_t both = *reinterpret_cast<const uint16_t*>(tile_exponents + quad_column());
    return {{{both & 0xff}, {both >> 8}}};
  }

  __device__ void write(uint8_t* tile_exponents) const {
    if (quad_lane() != 0) return;
    *reinterpret_cast<uint16_t*>(tile_exponents + quad_column()) = of[0].exponent | of[1].exponent
                                                                                        << 8;
  }

  __device__ float2 values() const { return {of[0].value(), of[1].value()}; }
  __device__ float2 inverses() const { return {of[0].inverse(), of[1].inverse()}; }
};

// A lane's share of one fragment of a plane, in the order of a Fragment's values.
struct alignas(16) PlaneWords {
  uint32_t words[4];
};

using Plane = PlaneWords[kFragments][kWarpSize];

// Adds or subtracts a plane's values, by multiplying them with an identity matrix. One MMA replaces
// four conversions and four additions. It truncates, but a plane's sums are all exact in fp32.
template <bool Subtracts = false>
__device__ inline void add_plane(Fragment& sums, const PlaneWords& plane) {
  constexpr uint32_t kOne = Subtracts ? 0xbc00 : 0x3c00;
  const uint32_t identity = quad() / 2 == quad_lane() ? kOne << quad() % 2 * 16 : 0;
#pragma unroll
  for (int c = 0; c < 2; ++c) {
    ptx::mma_f16(sums.values[c], uint2{plane.words[2 * c], plane.words[2 * c + 1]}, identity);
  }
}

// The planes' sum, which still has its columns' gains.
__device__ inline Fragment joined(const PlaneWords& high, const PlaneWords& low) {
  Fragment sums{};
  add_plane(sums, high), add_plane(sums, low);
  return sums;
}

__device__ inline PlaneWords rounded(const Fragment& fragment) {
  const auto& [left, right] = fragment.values;
  return {
      {pack<__half>(left), pack<__half>(left + 2), pack<__half>(right), pack<__half>(right + 2)}};
}

// A tile's planes in global memory. A whole warp uses this.
class Planes {
 public:
  enum Which { kHigh, kLow };

  __device__ explicit Planes(char* tile)
      : own_(reinterpret_cast<PlaneWords*>(tile) + threadIdx.x % kWarpSize) {}

  __device__ void fetch(Which plane, int i, PlaneWords& own) const {
    ptx::load_streaming(own.words, at(plane, i));
  }

  // Splits and stores a fragment that has its gains.
  __device__ void store(int i, Fragment fragment) const {
    const PlaneWords high = rounded(fragment);
    add_plane<true>(fragment, high);
    ptx::store_words(at(kHigh, i), high.words);
    ptx::store_words(at(kLow, i), rounded(fragment).words);
  }

 private:
  __device__ PlaneWords* at(Which plane, int i) const {
    return own_ + (plane * kFragments + i) * kWarpSize;
  }

  PlaneWords* const own_;
};

// Loads a tile that is split if it has exponents, and they aren't 0.
__device__ inline void fetch_plain_or_split(Tile<float>& tile, const uint8_t* exponents) {
  const ColumnGains gains = exponents ? ColumnGains::read(exponents) : ColumnGains{};
  if (!__any_sync(kAllLanes, gains.of[0].exponent)) return tile.fetch();
  const Planes planes(tile.address());
  PlaneWords high[kFragments], low[kFragments];
#pragma unroll
  for (int i = 0; i < kFragments; ++i) {
    planes.fetch(Planes::kHigh, i, high[i]), planes.fetch(Planes::kLow, i, low[i]);
  }
#pragma unroll
  for (int i = 0; i < kFragments; ++i)
    tile.hold(i, joined(high[i], low[i]).times(gains.inverses()));
}

__device__ inline void mark_plain(uint8_t* exponents) { ColumnGains{}.write(exponents); }

}  // namespace ebbtide::log
