// Reads a head's log into a CTA, folds it into the checkpoint, and rounds new entries.
//
// Entries past the count may hold anything, so they are never loaded.
#pragma once

#include <cfloat>

#include "state_log/tile.cuh"

namespace ebbtide::log {

__device__ inline int row_of(const Rows& rows, int sequence) {
  const int row = rows.of_sequence ? load_index(rows.of_sequence.at(sequence)) : sequence;
  return row >= 0 && row < rows.count ? row : kNoRow;
}

// A cursor's load depends on the load of its row. Prefetching all cursors saves a small batch that
// second trip to DRAM. Call this after the routing's loads, which it would otherwise delay.
__device__ inline void prefetch_cursors(const Rows& rows, int cta_threads) {
  const unsigned row = blockIdx.y * cta_threads + threadIdx.x;
  if (blockIdx.z == 0 && row < rows.count) ptx::prefetch_l2(&rows.cursor(row));
}

// The load is issued here, so that others can follow it before it is used.
__device__ inline Cursor::Committed read_committed(const Rows& rows, int row) {
  uint32_t words[2];
  ptx::load_words(words, &rows.cursor(row).committed);
  return {static_cast<int>(words[0]), static_cast<int>(words[1])};
}

__device__ inline int length_within(int length, const Log& log) {
  return min(max(length, 0), log.capacity);
}

// Records a step's entries as pending. One thread of each layer's step calls this for a sequence.
__device__ inline void record_step(const Log& log, int row, int tokens, bool wrote_back) {
  Cursor::Pending& pending = log.rows.cursor(row).pending;
  pending.count = tokens;
  if (wrote_back) ptx::atomic_max(&pending.folded_layers, log.layer + 1);
}

// The entries of one value head in one row. A whole log has fewer than 2^31, so indices are 32-bit.
class HeadLog {
 public:
  __device__ HeadLog(const Log& log, const Heads& heads, int row, int key_head, int member)
      : log_(log),
        heads_(heads),
        first_key_((row * heads.key_heads + key_head) * log.capacity),
        first_(first_key_ * heads.group + member * log.capacity) {}

  __device__ const Heads& heads() const { return heads_; }
  __device__ uint16_t* key(int entry) const {
    return log_.keys + uint64_t{first_key_ + entry} * heads_.key_dim;
  }
  __device__ uint16_t* update(int entry) const {
    return log_.updates + uint64_t{first_ + entry} * heads_.value_dim;
  }
  __device__ float& scale(int entry) const { return log_.scales[first_ + entry]; }
  __device__ float& decay(int entry) const { return log_.decays[first_ + entry]; }
  __device__ float* channel_decays(int entry) const {
    return log_.decays + uint64_t{first_ + entry} * heads_.key_dim;
  }

 private:
  const Log& log_;
  const Heads heads_;
  const unsigned first_key_, first_;
};

// A head's logged keys or updates in shared memory, as fp16 and zero past the last entry. The
// padding spreads a quad's reads over the banks.
template <int Width>
struct alignas(16) StagedVectorsOf {
  uint16_t entries[kMaxEntries][Width + 8];

  // The CTA's first kThreads start copying `count` vectors of `size`. wait_for_copies() and a
  // barrier must follow. Of a vector longer than kBlockChannels, they copy the block from `first`.
  __device__ void copy(const uint16_t* vectors, int size, int count, int first = 0) {
    const unsigned index = first + own_index();
    const bool wanted = static_cast<int>(own_entry()) < count && index < size;
    copy_own(vectors + (wanted ? own_entry() * size + index : 0), wanted);
  }

  // A thread's part of a copy is eight values.
  static_assert(kThreads * 8 == kMaxEntries * kBlockChannels && kBlockChannels == kBlockColumns);
  __device__ static unsigned own_entry() { return threadIdx.x / 16; }
  __device__ static unsigned own_index() { return threadIdx.x % 16 * 8; }
  __device__ void copy_own(const uint16_t* source, bool wanted) {
    ptx::copy_async(&entries[own_entry()][own_index()], source, wanted);
  }

  __device__ float2 pair(unsigned entry, unsigned index) const {
    return __half22float2(reinterpret_cast<const __half2&>(entries[entry][index]));
  }

  // Fragment i of the keys, read as a tile with an entry for each column.
  __device__ Fragment key_fragment(int i) const {
    Fragment fragment;
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      const uint16_t* key = entries[2 * quad() + e] + i * kFragmentChannels;
      const uint2 four = reinterpret_cast<const uint2*>(key)[quad_lane()];
      unpack<__half>(four.x, fragment.values[e]), unpack<__half>(four.y, fragment.values[e] + 2);
    }
    return fragment;
  }

  // The updates of a warp's tile, read as a fragment with an entry for each channel.
  __device__ Fragment update_fragment(int warp) const {
    Fragment fragment;
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      const float2 columns = pair(4 * quad_lane() + e, warp * kTileColumns + quad_column());
      fragment.values[0][e] = columns.x, fragment.values[1][e] = columns.y;
    }
    return fragment;
  }
};

using StagedVectors = StagedVectorsOf<kBlockChannels>;

// What the checkpoint and each entry are multiplied by in the current state. An entry's weight is
// its scale times the decays of the entries after it. Decays are never divided by, so one that
// underflows does no harm.
template <bool PerChannel>
struct Weights;

template <>
struct alignas(16) Weights<false> {
  float entries[kMaxEntries];
  float checkpoint;

  // The most that a Fold multiplies the checkpoint by, and a key.
  __device__ float2 largest() const { return {checkpoint, 1.f}; }

  // One warp computes the weights, with a lane for each entry.
  class WeightLoader {
   public:
    __device__ void fetch(const HeadLog& log, int count) {
      if (lane() >= count) return;
      scale_ = __uint_as_float(ptx::load_u32(&log.scale(lane())));
      decay_ = __uint_as_float(ptx::load_u32(&log.decay(lane())));
    }

    __device__ void stage(Weights& weights) const {
      float from_here = decay_;
#pragma unroll
      for (int step = 1; step < kMaxEntries; step *= 2) {
        from_here *= __shfl_down_sync(kAllLanes, from_here, step);
      }
      const float weight = scale_ * __shfl_down_sync(kAllLanes, from_here, 1);
      if (lane() < kMaxEntries) weights.entries[lane()] = weight;
      if (lane() == 0) weights.checkpoint = from_here;
    }

   private:
    __device__ static int lane() { return threadIdx.x % kWarpSize; }

    float scale_ = 0.f, decay_ = 1.f;
  };
};

template <>
struct alignas(16) Weights<true> {
  float entries[kMaxEntries][kBlockChannels + 4];
  float checkpoint[kBlockChannels];

  // As above. A whole warp calls this.
  __device__ float2 largest() const {
    const auto own = [](const float* row) {
      return largest_magnitude(reinterpret_cast<const float4*>(row)[threadIdx.x % kWarpSize]);
    };
    float most = 0.f;
#pragma unroll
    for (const float* row : entries) most = fmaxf(most, own(row));
    return {warp_max(own(checkpoint)), warp_max(most)};
  }

  // Each of the CTA's first kWarps computes the weights of one fragment of channels. A quad takes
  // two entries, and each of its lanes four channels.
  class WeightLoader {
   public:
    __device__ void fetch(const HeadLog& log, int count) {
#pragma unroll
      for (int e = 0, entry = 2 * quad(); e < 2; ++e, ++entry) {
        if (entry >= count || channel() >= log.heads().key_dim) break;
        scales_[e] = __uint_as_float(ptx::load_u32(&log.scale(entry)));
        ptx::load_words(decays_[e], log.channel_decays(entry) + channel());
      }
    }

    __device__ void stage(Weights& weights) const {
      constexpr int kQuads = kWarpSize / 4;
      float first[4], second[4], from_here[4];
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        const float second_decay = __uint_as_float(decays_[1][c]);
        from_here[c] = __uint_as_float(decays_[0][c]) * second_decay;
#pragma unroll
        for (int quads = 1; quads < kQuads; quads *= 2) {
          const float later = __shfl_down_sync(kAllLanes, from_here[c], 4 * quads);
          if (quad() + quads < kQuads) from_here[c] *= later;
        }
        const float next = __shfl_down_sync(kAllLanes, from_here[c], 4);
        const float later = quad() + 1 < kQuads ? next : 1.f;
        first[c] = scales_[0] * (second_decay * later), second[c] = scales_[1] * later;
      }
      const auto store = [](float* row, const float (&four)[4]) {
        reinterpret_cast<float4&>(row[channel()]) = {four[0], four[1], four[2], four[3]};
      };
      store(weights.entries[2 * quad()], first), store(weights.entries[2 * quad() + 1], second);
      if (quad() == 0) store(weights.checkpoint, from_here);
    }

   private:
    static constexpr uint32_t kOne = 0x3f800000;
    static_assert(kWarps * kFragmentChannels == kBlockChannels && kMaxEntries == kWarpSize / 2);
    __device__ static int channel() {
      return threadIdx.x / kWarpSize * kFragmentChannels + 4 * quad_lane();
    }

    uint32_t decays_[2][4] = {{kOne, kOne, kOne, kOne}, {kOne, kOne, kOne, kOne}};
    float scales_[2] = {};
  };
};

// Folds the log into a warp's tile: it turns a fragment of the checkpoint into that of the state
// after the last entry. Per-head weights multiply the updates, and per-channel weights the keys.
// The other operand stays exact in TF32, so only one needs splitting.
template <bool PerChannel>
class Fold {
 public:
  template <int Width>
  __device__ Fold(const StagedVectors& keys, const StagedVectorsOf<Width>& updates,
                  const Weights<PerChannel>& weights, int warp)
      : keys_(keys), weights_(weights) {
    const Fragment fragment = updates.update_fragment(warp);
    const auto& [left, right] = fragment.values;
#pragma unroll
    for (int e = 0; e < 4; e += 2) {
      float2 w = {1.f, 1.f};
      if constexpr (!PerChannel)
        w = reinterpret_cast<const float2&>(weights.entries[4 * quad_lane() + e]);
      updates_[e / 2] =
          SplitTf32<4>({w.x * left[e], w.x * right[e], w.y * left[e + 1], w.y * right[e + 1]});
    }
  }

  // Bounds on the results in the quad's two columns, given the checkpoint's largest magnitudes. No
  // decay counts as stronger than 2^-80, so that the gains for these keep scale()'s factors
  // finite.
  __device__ float2 bounds(float2 largest) const {
    const auto [most_checkpoint, most_entry] = weights_.largest();
    const auto bound = [&](int c, float old) {
      float sum = 0.f;
#pragma unroll
      for (int i = 0; i < 4; ++i) sum += fabsf(updates_[i / 2].high[i % 2 * 2 + c]);
      return fmaf(fmaxf(most_checkpoint, 0x1p-80f), old, most_entry * warp_reduce_sum<4>(sum));
    };
    return {bound(0, largest.x), bound(1, largest.y)};
  }

  // From now on the checkpoint's two columns are multiplied by `scales`, and the results by
  // `gains`. Both are powers of two.
  __device__ void scale(float2 scales, float2 gains) {
    scales_ = ptx::mul2(scales, gains);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float gain = i % 2 ? gains.y : gains.x;
      updates_[i / 4].high[i % 4] *= gain, updates_[i / 4].low[i % 4] *= gain;
    }
  }

  __device__ Fragment operator()(Fragment fragment, int i) const {
    float sums[2][4] = {};  // for the even channels, and the odd ones
#pragma unroll
    for (int e = 0; e < 4; e += 2) {
      const SplitTf32<4>& updates = updates_[e / 2];
      const float2 first = key(e, i), second = key(e + 1, i);
      const float keys[2][2] = {{first.x, second.x}, {first.y, second.y}};
#pragma unroll
      for (int odd = 0; odd < 2; ++odd) {
        if constexpr (PerChannel) {
          const SplitTf32<2> split(keys[odd]);
          ptx::mma_tf32(sums[odd], updates.high, split.low);
          ptx::mma_tf32(sums[odd], updates.high, split.high);
        } else {
          ptx::mma_tf32(sums[odd], updates.low, keys[odd]);
          ptx::mma_tf32(sums[odd], updates.high, keys[odd]);
        }
      }
    }
    // The tensor cores truncate, so the checkpoint is added outside them.
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const float decay = checkpoint_weight(i * kFragmentChannels + 4 * quad_lane() + c);
      fragment.values[0][c] = fmaf(decay * scales_.x, fragment.values[0][c], sums[c % 2][c / 2]);
      fragment.values[1][c] =
          fmaf(decay * scales_.y, fragment.values[1][c], sums[c % 2][c / 2 + 2]);
    }
    return fragment;
  }

 private:
  // The quad's two channels in fragment i of the lane's entry e.
  __device__ float2 key(int e, int i) const {
    const unsigned entry = 4 * quad_lane() + e, channel = i * kFragmentChannels + 2 * quad();
    const float2 key = keys_.pair(entry, channel);
    if constexpr (PerChannel) {
      const float2 weight = reinterpret_cast<const float2&>(weights_.entries[entry][channel]);
      return {weight.x * key.x, weight.y * key.y};
    }
    return key;
  }

  __device__ float checkpoint_weight(unsigned channel) const {
    if constexpr (PerChannel) {
      return weights_.checkpoint[channel];
    } else {
      return weights_.checkpoint;
    }
  }

  const StagedVectors& keys_;
  const Weights<PerChannel>& weights_;
  SplitTf32<4> updates_[2];
  float2 scales_ = {1.f, 1.f};
};

// A warp divides a vector by its largest magnitude and stores it as fp16. Returns that magnitude.
// Unless it `stores`, it only measures. A lane has four values of each block, or zeros past `size`.
template <int Blocks>
__device__ inline float store_normalised(uint16_t* destination, const float4 (&fours)[Blocks],
                                         int size, bool stores) {
  const int first = threadIdx.x % kWarpSize * 4;
  float own = largest_magnitude(fours[0]);
#pragma unroll
  for (int i = 1; i < Blocks; ++i) own = fmaxf(own, largest_magnitude(fours[i]));
  const float largest = warp_max(fmaxf(own, FLT_MIN));
#pragma unroll
  for (int i = 0, index = first; i < Blocks; ++i, index += kBlockChannels) {
    if (stores && index < size) {
      const float4 x = fours[i];
      const float r = __fdividef(1.f, largest), values[4] = {x.x * r, x.y * r, x.z * r, x.w * r};
      ptx::store_words<2>(destination + index, {pack<__half>(values), pack<__half>(values + 2)});
    }
  }
  return largest;
}

// The same, for a vector in shared memory.
template <int Blocks = 1>
__device__ inline float store_normalised(uint16_t* destination, const float* vector, int size,
                                         bool stores = true) {
  float4 fours[Blocks];
#pragma unroll
  for (int i = 0, index = threadIdx.x % kWarpSize * 4; i < Blocks; ++i, index += kBlockChannels) {
    fours[i] = index < size ? reinterpret_cast<const float4&>(vector[index]) : float4{};
  }
  return store_normalised(destination, fours, size, stores);
}

}  // namespace ebbtide::log
