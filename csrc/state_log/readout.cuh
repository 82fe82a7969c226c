// Multiplies a state, which is a checkpoint and a log, by a step's vectors.
//
// Thread n of a CTA stands for its column n, and for channel n of its keys. A warp loads,
// multiplies and writes back only its own 32 of each, so that few steps need a barrier. The columns
// may belong to several heads that share their keys.
#pragma once

#include "common/launch.cuh"
#include "state_log/buffer.cuh"

namespace ebbtide::log {

constexpr int kChannelWarps = kBlockChannels / kWarpSize;

// It lives in shared memory, and whole warps call its methods.
template <typename State, int Warps, int Count>
class Readout {
  static constexpr bool kSplit = std::is_same_v<State, Split>;

  using Buffer = CheckpointBuffer<State, Warps>;
  using OwnOperands = Operands<State, Count>;

  Buffer buffer_;
  StagedVectors keys_;
  StagedVectorsOf<Warps * kWarpSize> updates_;
  // Each warp's share of the vectors' dot products with the logged keys.
  alignas(16) float key_dots_[kChannelWarps][Count][kMaxEntries];

  __device__ static unsigned lane() { return threadIdx.x % kWarpSize; }

  // A warp copies its part of the entries in two passes, with eight values to each lane.
  template <typename Staged>
  __device__ static void copy_entries(Staged& staged, int warp, const uint16_t* own, int size,
                                      int count) {
#pragma unroll
    for (int pass = 0, entry = quad(); pass < 2; ++pass, entry += kMaxEntries / 2) {
      ptx::copy_async(&staged.entries[entry][copied_index(warp)],
                      own + (entry < count ? entry * size : 0), entry < count);
    }
  }

 public:
  static constexpr int kTileBytes = Buffer::kTileBytes;

  OwnOperands operands;

  // The first of the eight channels, or columns, of each entry that this lane copies.
  __device__ static unsigned copied_index(int warp) { return warp * kWarpSize + quad_lane() * 8; }

  // These two start copies, and wait_for_log() must follow. `own` is that index in entry 0.
  __device__ void copy_keys(int warp, const uint16_t* own, int count) {
    copy_entries(keys_, warp, own, kBlockChannels, count);
  }

  __device__ void copy_updates(int warp, const uint16_t* own, int value_dim, int count) {
    copy_entries(updates_, warp, own, value_dim, count);
  }

  __device__ static void wait_for_log() { ptx::wait_for_copies(), __syncwarp(); }

  // Starts the copies of the warp's first `tiles`. place_of(n) gives the CTA's tile number n.
  template <typename PlaceOf>
  __device__ void request(int warp, int tiles, PlaceOf place_of) {
    if (lane() != 0) return;
    ptx::Mbarrier& barrier = buffer_.barriers[warp];
    barrier.init();
    barrier.expect_bytes(tiles * Buffer::kReadBytes);
#pragma unroll
    for (int i = 0, tile = warp * kWarpTiles; i < kWarpTiles; ++i, ++tile) {
      if (i < tiles) buffer_.request(tile, place_of(tile).columns, barrier);
    }
  }

  // Brings what only a write-back reads to L2.
  template <typename PlaceOf>
  __device__ void expect_write_back(int warp, int tiles, PlaceOf place_of) const {
    if (lane() != 0) return;
#pragma unroll
    for (int i = 0, tile = warp * kWarpTiles; i < kWarpTiles; ++i, ++tile) {
      if (kSplit && i < tiles)
        ptx::prefetch_l2_bulk(place_of(tile).columns + sizeof(Plane), sizeof(Plane));
    }
  }

  // Leaves the scales of split tiles, and splits those that are still plain. It follows a barrier
  // after the request. `exponent` is that of the thread's column.
  template <typename PlaceOf>
  __device__ void stage_scales(int warp, int tiles, uint32_t exponent, PlaceOf place_of) {
    if constexpr (kSplit) {
      buffer_.scales[warp * kWarpSize + lane()] = HalfGain{exponent}.inverse();
      const unsigned plain_columns = __ballot_sync(kAllLanes, exponent == 0);
      __syncwarp();
      if (plain_columns) [[unlikely]] {
        const auto is_plain = [&](int tile) {
          return plain_columns >> tile % kWarpTiles * kTileColumns & 1;
        };
        buffer_.barriers[warp].wait(0);
        buffer_.split(warp * kWarpTiles, tiles, is_plain, place_of);
      }
    }
  }

  // Multiplies the warp's channels of the logged keys by those of `count` vectors. A barrier must
  // follow. `weights` are those that differ by channel.
  template <bool PerChannel>
  __device__ void multiply_keys(int warp, const Vector* vectors, int count,
                                const Weights<PerChannel>& weights) {
    Fragment keys[2];
#pragma unroll
    for (int n = 0, i = 2 * warp; n < 2; ++n, ++i) {
      keys[n] = keys_.key_fragment(i);
      if constexpr (PerChannel) {
#pragma unroll
        for (int e = 0; e < 2; ++e) {
          const float* entry = weights.entries[2 * quad() + e];
          keys[n].multiply_column(e, reinterpret_cast<const float4*>(entry)[4 * i + quad_lane()]);
        }
      }
    }
    for_each_group<8>(count, [&](int first) {
      Products products;
#pragma unroll
      for (int n = 0, i = 2 * warp; n < 2; ++n, ++i) {
        products.add<!PerChannel>(keys[n], vectors[operands.own(first)].four(4 * i + quad_lane()));
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int operand = first + 2 * quad_lane() + i;
        const float2 dots = {products[i], products[i + 2]};
        if (Count >= 8 || operand < Count) {
          reinterpret_cast<float2*>(key_dots_[warp][operand])[quad()] = dots;
        }
      }
    });
  }

  // Waits for `Tiles` tiles of one request, and leaves their products with each of `count` operands
  // in results_of(operand)[column]. weights_of(n) gives the weights of the CTA's tile number n. If
  // they differ by channel, the operands already include the checkpoint's.
  template <int Tiles, typename WeightsOf, typename ResultsOf>
  __device__ void read(int first_tile, int count, WeightsOf weights_of, ResultsOf results_of) {
    buffer_.barriers[first_tile / kWarpTiles].wait(0);
    for_each_group<8 * OwnOperands::kEights>(count, [&](int first) {
      typename OwnOperands::Sums sums[Tiles];
      buffer_.multiply(first_tile, [&](int index) { return operands.fours(first, index); }, sums);
#pragma unroll
      for (int eight = 0; eight < OwnOperands::kEights; ++eight) {
        const int operand = operands.own(first + 8 * eight);
        const float4 dots = key_dots_of(operand);
#pragma unroll
        for (int i = 0, tile = first_tile; i < Tiles; ++i, ++tile) {
          const auto products_of = [&](int half) { return sums[i].columns(eight, half); };
          add_log(tile, operand, products_of, dots, weights_of(tile), results_of(operand));
        }
      }
    });
    __syncwarp();
  }

  // Folds the log into some tiles.
  template <typename PlaceOf, typename WeightsOf>
  __device__ void write_back(int first_tile, int tiles, PlaceOf place_of, WeightsOf weights_of,
                             const Rounding& rounding = {}) {
    const auto fold_of = [&](int tile) { return Fold(keys_, updates_, weights_of(tile), tile); };
    buffer_.write_back(first_tile, tiles, place_of, fold_of, rounding);
  }

 private:
  template <int Size, typename Visit>
  __device__ static void for_each_group(int count, Visit visit) {
#pragma unroll 1
    for (int first = 0;;) {
      visit(first);
      first += Size;
      if (Count <= Size || first >= count) break;
    }
  }

  // Weighs an operand's products with a tile of the checkpoint, adds the log's, and stores the
  // sums.
  template <typename ProductsOf, bool PerChannel>
  __device__ void add_log(int tile, int operand, ProductsOf products_of, float4 dots,
                          const Weights<PerChannel>& weights, float* results) const {
    float weight = 1.f;  // the checkpoint's
    if constexpr (!PerChannel) {
      weight = weights.checkpoint;
      dots = times(dots, reinterpret_cast<const float4*>(weights.entries)[quad_lane()]);
    }
    TileProducts logged;
    logged.add<true>(updates_.update_fragment(tile), dots);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int column = tile * kTileColumns + TileProducts::first_column(half);
      float2 own = products_of(half);
      if constexpr (std::is_same_v<Multiplied<State>, __half>) {
        const float scale = operands.vectors[operand].inverse_gain;
        own = ptx::mul2(own, {scale, scale});
      }
      if constexpr (kSplit) {
        own = ptx::mul2(own, reinterpret_cast<const float2&>(buffer_.scales[column]));
      }
      if (Count >= 8 || quad() < Count) {
        *reinterpret_cast<float2*>(results + column) =
            ptx::fma2(own, {weight, weight}, logged.columns(half));
      }
    }
  }

  // The operand's dot products with the lane's four logged keys.
  __device__ float4 key_dots_of(int operand) const {
    float4 sum = reinterpret_cast<const float4*>(key_dots_[0][operand])[quad_lane()];
#pragma unroll
    for (int warp = 1; warp < kChannelWarps; ++warp) {
      sum = plus(sum, reinterpret_cast<const float4*>(key_dots_[warp][operand])[quad_lane()]);
    }
    return sum;
  }
};

template <typename State>
constexpr Form kFormOf = std::is_same_v<State, Split> ? Form::kSplit
                         : sizeof(State) == 4         ? Form::kFp32
                                                      : Form::k16Bit;

// Calls run.operator()<State>() for the type of a step's checkpoints.
template <typename Run>
void with_checkpoint_type(DType dtype, const Log& log, Run run) {
  if (log.exponents) return run.template operator()<Split>();
  if (dtype == DType::kFloat32) run.template operator()<float>();
  if (dtype == DType::kFloat16) run.template operator()<__half>();
  if (dtype == DType::kBFloat16) run.template operator()<__nv_bfloat16>();
}

}  // namespace ebbtide::log
