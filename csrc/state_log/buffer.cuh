// A CTA's tiles of a checkpoint in shared memory, for keys of one block.
//
// A warp has two neighbouring tiles. Their methods take the number of the first, and a function
// that gives the TilePlace of a tile's number.
#pragma once

#include "state_log/entries.cuh"
#include "state_log/operand.cuh"

namespace ebbtide::log {

constexpr int kWarpTiles = kWarpSize / kTileColumns;

struct TilePlace {
  char* columns;
  uint8_t* exponents;  // if the log splits its checkpoints
  uint3 rng_id;        // for stochastic rounding
};

template <typename State, int Warps>
class alignas(32) CheckpointBuffer {
  static constexpr int kColumnBytes = kBlockChannels * sizeof(State);
  static constexpr int kHalfBytes = kTileColumns / 2 * kColumnBytes;
  using Halves = char[Warps * kWarpTiles][kHalfBytes];

  // The barriers put the tiles' halves in different banks.
  Halves first_halves_;

 public:
  ptx::Mbarrier barriers[64 / sizeof(ptx::Mbarrier)];

 private:
  Halves second_halves_;

  // One of the quad's two columns.
  __device__ const char* column(int tile, int c) const {
    return (quad() % 2 ? second_halves_ : first_halves_)[tile] +
           (quad() / 2 * 2 + c) * kColumnBytes;
  }

  __device__ Fragment fragment(int tile, int i) const {
    Fragment fragment;
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      const auto* fours = reinterpret_cast<const Vec4<State>*>(column(tile, c));
      Vec4<State>(fours[4 * i + quad_lane()]).widen(fragment.values[c]);
    }
    return fragment;
  }

 public:
  static constexpr int kTileBytes = 2 * kHalfBytes, kReadBytes = kTileBytes;

  __device__ void request(int tile, const char* columns, ptx::Mbarrier& barrier) {
    barrier.bulk_copy(first_halves_[tile], columns, kHalfBytes);
    barrier.bulk_copy(second_halves_[tile], columns + kHalfBytes, kHalfBytes);
  }

  // fours_at(n) gives the quad's operands in the four channels from 4n on.
  template <typename FoursAt, typename Sums, int Tiles>
  __device__ void multiply(int first, FoursAt fours_at, Sums (&sums)[Tiles]) const {
    if constexpr (std::is_same_v<State, float>) {
#pragma unroll
      for (int i = 0; i < kFragments; ++i) {
        const auto fours = fours_at(4 * i + quad_lane());
#pragma unroll
        for (int n = 0; n < Tiles; ++n) sums[n].add(fours, fragment(first + n, i));
      }
    } else {
#pragma unroll
      for (int i = 0, eight = quad_lane(); i < kFragments / 2; ++i, eight += 4) {
        const auto earlier = fours_at(2 * eight), later = fours_at(2 * eight + 1);
#pragma unroll
        for (int n = 0; n < 2 * Tiles; ++n) {
          const uint4 words = reinterpret_cast<const uint4*>(column(first + n / 2, n % 2))[eight];
          sums[n / 2].add(n % 2, earlier, {words.x, words.y});
          sums[n / 2].add(n % 2, later, {words.z, words.w});
        }
      }
    }
  }

  template <typename PlaceOf, typename FoldOf>
  __device__ void write_back(int first, int count, PlaceOf place_of, FoldOf fold_of,
                             const Rounding& rounding) const {
#pragma unroll 1
    for (int tile = first; tile < first + count; ++tile) {
      const TilePlace place = place_of(tile);
      const Tile<State> target(place.columns, kBlockChannels, 0);
      const auto fold = fold_of(tile);
#pragma unroll 4
      for (int i = 0; i < kFragments; ++i) {
        target.store(i, fold(fragment(tile, i), i), rounding, place.rng_id);
      }
    }
  }
};

// A split checkpoint's high plane.
template <int Warps>
class alignas(32) CheckpointBuffer<Split, Warps> {
  static constexpr int kLoadsInFlight = 4;  // fragments of the low plane

  Plane high_[Warps * kWarpTiles];

  __device__ PlaneWords high(int tile, int i) const {
    return high_[tile][i][threadIdx.x % kWarpSize];
  }

  // `room` is that of the warp's two high planes, which holds one plain tile.
  __device__ void split(int tile, const TilePlace& place, float4* room) {
    constexpr int kColumnFours = kBlockChannels / 4;
#pragma unroll 1
    for (int i = threadIdx.x % kWarpSize; i < kTileColumns * kColumnFours; i += kWarpSize) {
      ptx::copy_async(room + i, place.columns + i * sizeof(float4));
    }
    ptx::wait_for_copies(), __syncwarp();
    const float4* own = room + quad_column() * kColumnFours + quad_lane();
    float2 tops = {};
#pragma unroll 1
    for (int i = 0; i < kColumnFours; i += 4) {
      tops.x = fmaxf(tops.x, largest_magnitude(own[i]));
      tops.y = fmaxf(tops.y, largest_magnitude(own[kColumnFours + i]));
    }
    const ColumnGains gains = ColumnGains::for_largest({quad_max(tops.x), quad_max(tops.y)});
    gains.write(place.exponents);
    if (quad_lane() == 0) quad_scales(tile) = gains.inverses();
#pragma unroll 1
    for (int i = 0; i < kFragments; ++i) {
      const Fragment plain = Fragment::of(own[4 * i], own[kColumnFours + 4 * i]);
      Planes(place.columns).store(i, plain.times(gains.values()));
    }
    __syncwarp();
  }

  // The largest magnitude in each of the quad's columns.
  __device__ float2 largest(int tile) const {
    __half2 tops[2] = {};
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      const PlaneWords own = high(tile, i);
#pragma unroll
      for (int w = 0; w < 4; ++w) {
        tops[w / 2] = __hmax2(tops[w / 2], __habs2(reinterpret_cast<const __half2&>(own.words[w])));
      }
    }
    const auto of = [](__half2 top) { return quad_max(__half2float(__hmax(top.x, top.y))); };
    return {of(tops[0]), of(tops[1])};
  }

  __device__ float2& quad_scales(int tile) {
    return reinterpret_cast<float2&>(scales[tile * kTileColumns + quad_column()]);
  }

 public:
  static constexpr int kReadBytes = sizeof(Plane), kTileBytes = 2 * kReadBytes;

  float scales[Warps * kWarpSize];  // the inverse of each column's gain
  ptx::Mbarrier barriers[Warps];

  __device__ void request(int tile, const char* columns, ptx::Mbarrier& barrier) {
    barrier.bulk_copy(high_[tile], columns, kReadBytes);
  }

  // Splits those of the tiles that have arrived plain, and loads the high planes again. This
  // happens once for a sequence, so it is written to need few registers.
  template <typename IsPlain, typename PlaceOf>
  __device__ void split(int first, int count, IsPlain is_plain, PlaceOf place_of) {
#pragma unroll 1
    for (int tile = first; tile < first + count; ++tile) {
      if (is_plain(tile)) split(tile, place_of(tile), reinterpret_cast<float4*>(high_[first]));
    }
#pragma unroll 1
    for (int tile = first; tile < first + count; ++tile) {
      const Planes planes(place_of(tile).columns);
#pragma unroll 2
      for (int i = 0; i < kFragments; ++i) {
        planes.fetch(Planes::kHigh, i, high_[tile][i][threadIdx.x % kWarpSize]);
      }
    }
  }

  template <typename FoursAt, typename Sums, int Tiles>
  __device__ void multiply(int first, FoursAt fours_at, Sums (&sums)[Tiles]) const {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      const auto fours = fours_at(4 * i + quad_lane());
#pragma unroll
      for (int n = 0; n < Tiles; ++n) {
        const auto [words] = high(first + n, i);
        sums[n].add(0, fours, {words[0], words[1]});
        sums[n].add(1, fours, {words[2], words[3]});
      }
    }
  }

  // A column's new gain comes from a bound on its values, so they needn't wait for their maximum.
  // The bound starts from the old values each time, and so doesn't drift.
  template <typename PlaceOf, typename FoldOf>
  __device__ void write_back(int first, int count, PlaceOf place_of, FoldOf fold_of,
                             const Rounding&) {
#pragma unroll 1
    for (int tile = first; tile < first + count; ++tile) {
      const TilePlace place = place_of(tile);
      const Planes planes(place.columns);
      PlaneWords low[kLoadsInFlight];
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) planes.fetch(Planes::kLow, i, low[i]);
      auto fold = fold_of(tile);
      // A column of zeros may have any scale, whose product with the new gain could overflow.
      const float2 tops = largest(tile), old = quad_scales(tile);
      const float2 own_scales = {tops.x > 0 ? old.x : 0.f, tops.y > 0 ? old.y : 0.f};
      const float2 bounds = fold.bounds(ptx::mul2(tops, own_scales));
      const ColumnGains gains = ColumnGains::for_largest(bounds);
      gains.write(place.exponents);
      fold.scale(own_scales, gains.values());
#pragma unroll 1
      for (int i = 0; i < kFragments;) {
#pragma unroll
        for (int n = 0; n < kLoadsInFlight; ++n, ++i) {
          const Fragment old = joined(high(tile, i), low[n]);
          if (i + kLoadsInFlight < kFragments)
            planes.fetch(Planes::kLow, i + kLoadsInFlight, low[n]);
          planes.store(i, fold(old, i));
        }
      }
    }
  }
};

}  // namespace ebbtide::log
