// Four neighbouring channels of a token, for kernels in which a warp takes a row of 128.
#pragma once

#include "common/numeric.cuh"
#include "common/packed.cuh"

namespace ebbtide {

constexpr int kLaneChannels = 4;
constexpr int kRowChannels = kLaneChannels * kWarpSize;
using Floats = float[kLaneChannels];

// Four values of fp32, bf16 or fp16, which are zeros until they are loaded.
template <typename T>
struct alignas(kLaneChannels * sizeof(T)) Vec4 {
  static constexpr int kWords = sizeof(T), kPerWord = kLaneChannels / kWords;

  uint32_t words[kWords] = {};

  // Whether the channels at `first`, and at every `row_stride` from there, allow vector accesses.
  __device__ static bool is_dense(const char* first, int64_t row_stride, int64_t channel_stride) {
    return channel_stride == sizeof(T) &&
           (reinterpret_cast<uintptr_t>(first) | row_stride) % sizeof(Vec4) == 0;
  }

  __device__ static Vec4 rounded(const Floats& values) {
    Vec4 vec;
#pragma unroll
    for (int i = 0; i < kWords; ++i) vec.words[i] = pack<T>(values + i * kPerWord);
    return vec;
  }

  __device__ void widen(Floats& values) const {
#pragma unroll
    for (int i = 0; i < kWords; ++i) unpack<T>(words[i], values + i * kPerWord);
  }

  __device__ void gather(const char* first, int64_t stride) {
#pragma unroll
    for (int i = 0; i < kLaneChannels; ++i, first += stride) {
      words[i / kPerWord] |=
          kPerWord == 1 ? ptx::load_u32(first) : ptx::load_u16(first) << i % 2 * 16;
    }
  }
};

// Loads rows `begin` to `end`, but none outside 0 to `Count`. Row 0 would be at `first`.
template <typename T, int Count>
__device__ inline void load_rows(Vec4<T> (&rows)[Count], const char* first, int64_t row_stride,
                                 int64_t channel_stride, int begin, int end) {
  const auto each_row = [&](auto load) {
#pragma unroll
    for (int i = Count - 1; i >= 0; --i) {
      if (i >= begin && i < end) load(rows[i], first + i * row_stride);
    }
  };
  if (Vec4<T>::is_dense(first, row_stride, channel_stride)) {
    each_row([](Vec4<T>& row, const char* address) { ptx::load_words(row.words, address); });
  } else {
    each_row([&](Vec4<T>& row, const char* address) { row.gather(address, channel_stride); });
  }
}

}  // namespace ebbtide
