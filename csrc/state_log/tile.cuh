// Sixteen columns of a head's checkpoint, held by a warp and worked on by the tensor cores.
#pragma once

#include <algorithm>

#include "common/numeric.cuh"
#include "common/rounding.cuh"
#include "state_log/log.h"

namespace ebbtide::log {

constexpr int kChunkChannels = 16;

__device__ inline unsigned quad() { return threadIdx.x % kWarpSize / 4; }
__device__ inline unsigned quad_lane() { return threadIdx.x % 4; }

// The first of a quad's two columns. Neighbouring quads are in different halves of the tile.
__device__ inline unsigned quad_column() {
  return quad() % 2 * (kTileColumns / 2) + quad() / 2 * 2;
}

// A lane's share of 16 columns by 16 channels: a quad has two adjacent columns, and each of its
// lanes four adjacent channels. Both sides of an MMA may order their sums as they like, so this
// serves as its left operand and as its accumulator.
struct Chunk {
  float values[2][4];
};

// Values as sums of two TF32 numbers, which keep 21 bits between them.
template <int Count>
struct Split {
  float high[Count], low[Count];

  Split() = default;
  __device__ explicit Split(const float (&values)[Count]) {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      high[i] = ptx::truncate_to_tf32(values[i]);
      low[i] = values[i] - high[i];
    }
  }
};

// Sixteen columns times eight vectors, of which each quad names one. Lane n of a quad gets vectors
// 2n and 2n + 1 for its first column, and then for its second.
class Products {
 public:
  // `x` is the lane's four channels of its quad's vector. A chunk of 16-bit values is exact in
  // TF32.
  template <bool ExactChunk>
  __device__ void add(const Chunk& chunk, float4 x) {
    const auto& [left, right] = chunk.values;
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const float a[4] = {left[i], right[i], left[i + 1], right[i + 1]};
      const Split<2> b({i ? x.z : x.x, i ? x.w : x.y});
      if constexpr (ExactChunk) {
        ptx::mma_tf32(main_, a, b.high);
        ptx::mma_tf32(vector_low_, a, b.low);
      } else {
        const Split<4> split(a);
        ptx::mma_tf32(main_, split.high, b.high);
        ptx::mma_tf32(chunk_low_, split.low, b.high);
        ptx::mma_tf32(vector_low_, split.high, b.low);
      }
    }
  }

  __device__ float operator[](int i) const { return main_[i] + (chunk_low_[i] + vector_low_[i]); }

 private:
  float main_[4] = {}, chunk_low_[4] = {}, vector_low_[4] = {};
};

// A tile in shared memory, for keys of `KeyDim` channels. Padding puts its halves in different
// banks, and bulk copies are fastest to whole sectors.
template <typename State, int KeyDim>
struct alignas(128) TileBuffer {
  static_assert(KeyDim <= kBlockChannels || KeyDim % kBlockChannels == 0);
  static constexpr int kHalfColumns = kTileColumns / 2;
  static constexpr int kColumnBytes = std::min(KeyDim, kBlockChannels) * sizeof(State);
  static constexpr int kHalfBytes = kHalfColumns * kColumnBytes;

  char halves[2][kHalfBytes + 64];
  ptx::BulkCopies copies;

  __device__ char* column(int c) {
    return halves[c / kHalfColumns] + c % kHalfColumns * kColumnBytes;
  }
};

template <typename State>
class Tile {
 public:
  // The block of channels from `first` on. Prefetches are for keys of one block.
  __device__ Tile(char* head, int key_dim, int warp, int first = 0)
      : key_dim_(key_dim),
        first_(first),
        columns_(head + warp * kTileColumns * column_bytes() + first * sizeof(State)) {}

  // Brings the tile into L2 without tying up registers.
  __device__ void prefetch() const {
    constexpr int kLine = 128, kPass = kWarpSize * kLine;
    const int offset = threadIdx.x % kWarpSize * kLine;
#pragma unroll
    for (int pass = 0; pass < kTileColumns * kBlockChannels * sizeof(State); pass += kPass) {
      if (offset + pass < kTileColumns * column_bytes()) ptx::prefetch_l2(columns_ + offset + pass);
    }
  }

  // Starts the loads, which stay in flight until a chunk is read.
  __device__ void fetch() {
    const char* own = own_part();
    for_each_chunk([&](int i) {
#pragma unroll
      for (int c = 0; c < 2; ++c) ptx::load_once(words_[i][c], own + offset(i, c));
    });
  }

  // Starts the warp's copy number `batch` to its buffer, which ties up no register.
  template <int KeyDim>
  __device__ void copy_to(TileBuffer<State, KeyDim>& buffer, int batch) const {
    using Buffer = TileBuffer<State, KeyDim>;
    if (threadIdx.x % kWarpSize != 0) return;
    batch == 0 ? buffer.copies.open() : buffer.copies.follow_reads();
    buffer.copies.expect(2 * Buffer::kHalfBytes);
    if constexpr (KeyDim <= kBlockChannels) {
      buffer.copies.copy(buffer.halves[0], columns_, Buffer::kHalfBytes);
      buffer.copies.copy(buffer.halves[1], columns_ + Buffer::kHalfBytes, Buffer::kHalfBytes);
    } else {
#pragma unroll
      for (int c = 0; c < kTileColumns; ++c) {
        buffer.copies.copy(buffer.column(c), columns_ + c * column_bytes(), Buffer::kColumnBytes);
      }
    }
  }

  // Waits for that copy, and empties the buffer. A barrier must have followed the first copy.
  template <int KeyDim>
  __device__ void take_from(TileBuffer<State, KeyDim>& buffer, int batch) {
    constexpr int kColumnBytes = TileBuffer<State, KeyDim>::kColumnBytes;
    struct alignas(4 * kWords) Words {
      uint32_t words[kWords];
    };
    buffer.copies.wait(batch);
    const char* own =
        buffer.halves[quad() % 2] + quad() / 2 * 2 * kColumnBytes + quad_lane() * sizeof(Words);
    for_each_chunk([&](int i) {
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
  __device__ void for_each_chunk(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      if (i * kChunkChannels < key_dim_ - first_) visit(i);
    }
  }

  __device__ Chunk chunk(int i) const {
    Chunk chunk;
#pragma unroll
    for (int w = 0; w < 2 * kWords; ++w) {
      unpack<State>(words_[i][w / kWords][w % kWords],
                    chunk.values[w / kWords] + w % kWords * 4 / kWords);
    }
    return chunk;
  }

  __device__ void store(int i, const Chunk& chunk) const {
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      uint32_t words[kWords];
#pragma unroll
      for (int w = 0; w < kWords; ++w) words[w] = pack<State>(chunk.values[c] + w * 4 / kWords);
      ptx::store_words(own_part() + offset(i, c), words);
    }
  }

  // `name` tells this tile from all others that are rounded with the same seed.
  __device__ void store(int i, const Chunk& chunk, const Rounding& rounding, uint3 name) const {
    if constexpr (sizeof(State) == 2) {
      if (rounding.seed) {
        const unsigned place = (first_ + i * kChunkChannels) * kWarpSize + threadIdx.x % kWarpSize;
        const uint4 bits = random_bits(rounding, {place, name.x, name.y, name.z});
        const auto& [left, right] = chunk.values;
        ptx::store_words<2>(own_part() + offset(i, 0),
                            {pack_stochastically<State>(left, bits.x),
                             pack_stochastically<State>(left + 2, bits.y)});
        ptx::store_words<2>(own_part() + offset(i, 1),
                            {pack_stochastically<State>(right, bits.z),
                             pack_stochastically<State>(right + 2, bits.w)});
        return;
      }
    }
    store(i, chunk);
  }

 private:
  static constexpr int kChunks = kBlockChannels / kChunkChannels;
  static constexpr int kWords = sizeof(State);  // in four values

  __device__ int column_bytes() const { return key_dim_ * sizeof(State); }
  __device__ char* own_part() const {
    return columns_ + (quad_column() * column_bytes() + 4 * quad_lane() * unsigned{sizeof(State)});
  }
  __device__ static int offset(int chunk, int column, int column_bytes) {
    return column * column_bytes + chunk * kChunkChannels * sizeof(State);
  }
  __device__ int offset(int chunk, int column) const {
    return offset(chunk, column, column_bytes());
  }

  const int key_dim_, first_;
  char* const columns_;
  uint32_t words_[kChunks][2][kWords] = {};
};

}  // namespace ebbtide::log
