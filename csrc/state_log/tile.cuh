// Sixteen columns of a head's checkpoint, held by a warp and worked on by the tensor cores.
#pragma once

#include <algorithm>

#include "common/numeric.cuh"
#include "common/rounding.cuh"
#include "common/vec4.cuh"
#include "state_log/log.h"

namespace ebbtide::log {

constexpr int kFragmentChannels = 16;
constexpr int kFragments = kBlockChannels / kFragmentChannels;

__device__ inline unsigned quad() { return threadIdx.x % kWarpSize / 4; }
__device__ inline unsigned quad_lane() { return threadIdx.x % 4; }

// The first of a quad's two columns. Neighbouring quads are in different halves of the tile.
__device__ inline unsigned quad_column() {
  return quad() % 2 * (kTileColumns / 2) + quad() / 2 * 2;
}

// A lane's share of 16 columns by 16 channels: a quad has two adjacent columns, and each of its
// lanes four adjacent channels. An MMA allows any order of its rows and of its summed axis, so this
// serves both as its A operand and as its accumulator.
struct Fragment {
  float values[2][4];

  __device__ static Fragment of(float4 a, float4 b) {
    return {{{a.x, a.y, a.z, a.w}, {b.x, b.y, b.z, b.w}}};
  }

  __device__ Fragment times(float2 by) const {
    return of(ebbtide::times(column(0), by.x), ebbtide::times(column(1), by.y));
  }

  __device__ void multiply_column(int c, float4 by) {
    values[c][0] *= by.x, values[c][1] *= by.y, values[c][2] *= by.z, values[c][3] *= by.w;
  }

  __device__ float4 column(int c) const {
    return {values[c][0], values[c][1], values[c][2], values[c][3]};
  }
};

// Values as sums of two TF32 numbers, which keep 21 bits between them.
template <int Count>
struct SplitTf32 {
  float high[Count], low[Count];

  SplitTf32() = default;
  __device__ explicit SplitTf32(const float (&values)[Count]) {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      high[i] = ptx::truncate_to_tf32(values[i]);
      low[i] = values[i] - high[i];
    }
  }
};

// Accumulates the products of sixteen columns with eight vectors, of which each quad supplies one.
// Lane n of a quad gets the results of vectors 2n and 2n + 1 for its first column, and then for its
// second.
class Products {
 public:
  // `x` is the lane's four channels of its quad's vector. A fragment of 16-bit values is exact in
  // TF32, and needs no splitting.
  template <bool ExactFragment>
  __device__ void add(const Fragment& fragment, float4 x) {
    const auto& [left, right] = fragment.values;
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const float a[4] = {left[i], right[i], left[i + 1], right[i + 1]};
      const SplitTf32<2> b({i ? x.z : x.x, i ? x.w : x.y});
      if constexpr (ExactFragment) {
        ptx::mma_tf32(main_, a, b.high);
        ptx::mma_tf32(vector_low_, a, b.low);
      } else {
        const SplitTf32<4> split(a);
        ptx::mma_tf32(main_, split.high, b.high);
        ptx::mma_tf32(fragment_low_, split.low, b.high);
        ptx::mma_tf32(vector_low_, split.high, b.low);
      }
    }
  }

  __device__ float operator[](int i) const {
    return main_[i] + (fragment_low_[i] + vector_low_[i]);
  }

 private:
  float main_[4] = {}, fragment_low_[4] = {}, vector_low_[4] = {};
};

// A tile in shared memory, for keys of `KeyDim` channels. The padding puts its halves in different
// banks, and keeps them aligned to whole sectors, which bulk copies write fastest.
template <typename State, int KeyDim>
struct alignas(128) TileBuffer {
  static_assert(KeyDim <= kBlockChannels || KeyDim % kBlockChannels == 0);
  static constexpr int kHalfColumns = kTileColumns / 2;
  static constexpr int kColumnBytes = std::min(KeyDim, kBlockChannels) * sizeof(State);
  static constexpr int kHalfBytes = kHalfColumns * kColumnBytes;

  char halves[2][kHalfBytes + 64];
  ptx::Mbarrier barrier;

  __device__ char* column(int c) {
    return halves[c / kHalfColumns] + c % kHalfColumns * kColumnBytes;
  }

  // These two read the buffer as a Tile's do its registers, for keys of one block.
  template <typename Visit>
  __device__ void for_each_fragment(Visit visit) const {
#pragma unroll
    for (int i = 0; i < KeyDim / kFragmentChannels; ++i) visit(i);
  }

  __device__ Fragment fragment(int i) const {
    Fragment fragment;
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      const char* own = halves[quad() % 2] + (quad() / 2 * 2 + c) * kColumnBytes;
      const auto* fours = reinterpret_cast<const Vec4<State>*>(own);
      Vec4<State>(fours[i * kFragmentChannels / 4 + quad_lane()]).widen(fragment.values[c]);
    }
    return fragment;
  }
};

template <typename State>
class Tile {
 public:
  // The head's tile number `index`, for the block of channels from `first` on.
  __device__ Tile(char* head, int key_dim, int index, int first = 0)
      : key_dim_(key_dim),
        first_(first),
        columns_(head + index * kTileColumns * column_bytes() + first * sizeof(State)) {}

  // Brings a tile of the first block into L2 without tying up registers. Where keys have two
  // blocks, it brings in both blocks of half of the columns instead.
  __device__ void prefetch() const {
    constexpr int kLine = 128, kPass = kWarpSize * kLine;
    const int offset = threadIdx.x % kWarpSize * kLine;
#pragma unroll
    for (int pass = 0; pass < kTileColumns * kBlockChannels * sizeof(State); pass += kPass) {
      if (offset + pass < kTileColumns * column_bytes()) ptx::prefetch_l2(columns_ + offset + pass);
    }
  }

  // Starts the loads, which stay in flight until a fragment is read.
  __device__ void fetch() {
    const char* own = own_part();
    for_each_fragment([&](int i) {
#pragma unroll
      for (int c = 0; c < 2; ++c) ptx::load_streaming(words_[i][c], own + offset(i, c));
    });
  }

  // Starts a bulk copy to the warp's buffer, which ties up no register. `phase` counts the copies.
  template <int KeyDim>
  __device__ void copy_to(TileBuffer<State, KeyDim>& buffer, int phase) const {
    using Buffer = TileBuffer<State, KeyDim>;
    if (threadIdx.x % kWarpSize != 0) return;
    phase == 0 ? buffer.barrier.init() : buffer.barrier.fence_after_reads();
    buffer.barrier.expect_bytes(2 * Buffer::kHalfBytes);
    if constexpr (KeyDim <= kBlockChannels) {
      buffer.barrier.bulk_copy(buffer.halves[0], columns_, Buffer::kHalfBytes);
      buffer.barrier.bulk_copy(buffer.halves[1], columns_ + Buffer::kHalfBytes, Buffer::kHalfBytes);
    } else {
#pragma unroll
      for (int c = 0; c < kTileColumns; ++c) {
        buffer.barrier.bulk_copy(buffer.column(c), columns_ + c * column_bytes(),
                                 Buffer::kColumnBytes);
      }
    }
  }

  // Waits for that copy and moves it into registers, which frees the buffer. A barrier must follow
  // the first copy_to(), since that initialises the mbarrier.
  template <int KeyDim>
  __device__ void take_from(TileBuffer<State, KeyDim>& buffer, int phase) {
    constexpr int kColumnBytes = TileBuffer<State, KeyDim>::kColumnBytes;
    struct alignas(4 * kWords) Words {
      uint32_t words[kWords];
    };
    buffer.barrier.wait(phase);
    const char* own =
        buffer.halves[quad() % 2] + quad() / 2 * 2 * kColumnBytes + quad_lane() * sizeof(Words);
    for_each_fragment([&](int i) {
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        const Words four = *reinterpret_cast<const Words*>(own + offset(i, c, kColumnBytes));
#pragma unroll
        for (int w = 0; w < kWords; ++w) words_[i][c][w] = four.words[w];
      }
    });
    __syncwarp();
  }

  template <typename Visit>
  __device__ void for_each_fragment(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      if (i * kFragmentChannels < key_dim_ - first_) visit(i);
    }
  }

  __device__ Fragment fragment(int i) const {
    Fragment fragment;
#pragma unroll
    for (int w = 0; w < 2 * kWords; ++w) {
      unpack<State>(words_[i][w / kWords][w % kWords],
                    fragment.values[w / kWords] + w % kWords * 4 / kWords);
    }
    return fragment;
  }

  __device__ char* address() const { return columns_; }

  // Holds this in place of what fetch() would load.
  __device__ void hold(int i, const Fragment& fragment) {
#pragma unroll
    for (int w = 0; w < 2 * kWords; ++w) {
      words_[i][w / kWords][w % kWords] =
          pack<State>(fragment.values[w / kWords] + w % kWords * 4 / kWords);
    }
  }

  __device__ void store(int i, const Fragment& fragment) const {
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      uint32_t words[kWords];
#pragma unroll
      for (int w = 0; w < kWords; ++w) words[w] = pack<State>(fragment.values[c] + w * 4 / kWords);
      ptx::store_words(own_part() + offset(i, c), words);
    }
  }

  // `rng_id` goes into the Philox counter, and must differ for all tiles that share a seed.
  __device__ void store(int i, const Fragment& fragment, const Rounding& rounding,
                        uint3 rng_id) const {
    if constexpr (sizeof(State) == 2) {
      if (rounding.seed) {
        const unsigned position =
            (first_ + i * kFragmentChannels) * kWarpSize + threadIdx.x % kWarpSize;
        const uint4 bits = random_bits(rounding, {position, rng_id.x, rng_id.y, rng_id.z});
        const auto& [left, right] = fragment.values;
        ptx::store_words<2>(own_part() + offset(i, 0),
                            {pack_stochastically<State>(left, bits.x),
                             pack_stochastically<State>(left + 2, bits.y)});
        ptx::store_words<2>(own_part() + offset(i, 1),
                            {pack_stochastically<State>(right, bits.z),
                             pack_stochastically<State>(right + 2, bits.w)});
        return;
      }
    }
    store(i, fragment);
  }

 private:
  static constexpr int kWords = sizeof(State);  // 32-bit words in four values

  __device__ int column_bytes() const { return key_dim_ * sizeof(State); }
  __device__ char* own_part() const {
    return columns_ + (quad_column() * column_bytes() + 4 * quad_lane() * unsigned{sizeof(State)});
  }
  __device__ static int offset(int fragment, int column, int column_bytes) {
    return column * column_bytes + fragment * kFragmentChannels * sizeof(State);
  }
  __device__ int offset(int fragment, int column) const {
    return offset(fragment, column, column_bytes());
  }

  const int key_dim_, first_;
  char* const columns_;
  uint32_t words_[kFragments][2][kWords] = {};
};

}  // namespace ebbtide::log
