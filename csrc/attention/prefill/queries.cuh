// Brings a consumer's query rows of any dtype into shared memory as e4m3.
#pragma once

#include "attention/gain.cuh"
#include "attention/rows.cuh"

namespace ebbtide::attention {

// Four values as e4m3 twice over: their leading four bits, and what those leave.
struct TwoParts {
  uint32_t leading, remainder;

  __device__ explicit TwoParts(const float* four) {
    const auto cut = [](float value) {
      return __uint_as_float(__float_as_uint(value) & ~0xfffffu);
    };
    const float4 cuts{cut(four[0]), cut(four[1]), cut(four[2]), cut(four[3])};
    leading = narrow_to_e4m3(cuts);
    remainder =
        narrow_to_e4m3({four[0] - cuts.x, four[1] - cuts.y, four[2] - cuts.z, four[3] - cuts.w});
  }
};

// A thread's share of one or two rows, as fp16 or bf16: eight columns of every 32.
template <int D, int Halves>
class QueryShare {
 public:
  // The rows are `row` and the eighth after it. One past the end reads as zeros.
  __device__ QueryShare(const Params& p, const Rows& rows, int row) {
    const bool is_narrow = p.q.dtype == DType::kFloat8;
#pragma unroll
    for (int half = 0; half < Halves; ++half) {
      if (row + 8 * half >= rows.count) continue;
      const Row query(p, rows, row + 8 * half);
      const char* own = p.q.at(query.token, query.head) + threadIdx.x % 4 * (is_narrow ? 8 : 16);
      if (is_narrow) {
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          ptx::load_words(reinterpret_cast<uint32_t (&)[2]>(words_[half][step]), own + 32 * step);
        }
      } else {
#pragma unroll
        for (int step = 0; step < kSteps; ++step)
          ptx::load_words(words_[half][step], own + 64 * step);
      }
    }
    if (is_narrow) widen();
  }

  // Writes a row to `tile` with the gain that fills e4m3's range, and returns that gain.
  template <typename T, typename QueryTile>
  __device__ Gain narrow(int half, QueryTile& tile, int row) const {
    return write<T>(half, tile, row, [](char* target, const float (&v)[8]) {
      *reinterpret_cast<uint2*>(target) = {narrow_to_e4m3({v[0], v[1], v[2], v[3]}),
                                           narrow_to_e4m3({v[4], v[5], v[6], v[7]})};
    });
  }

  // The same in two parts, with the remainder eight rows further down.
  template <typename T, typename QueryTile>
  __device__ Gain split(QueryTile& tile, int row) const {
    return write<T>(0, tile, row, [](char* target, const float (&v)[8]) {
      const TwoParts first(v), second(v + 4);
      *reinterpret_cast<uint2*>(target) = {first.leading, second.leading};
      *reinterpret_cast<uint2*>(target + 8 * QueryTile::kBlockWidth) = {first.remainder,
                                                                        second.remainder};
    });
  }

 private:
  static constexpr int kSteps = D / 32;

  template <typename T, typename QueryTile, typename Store>
  __device__ Gain write(int half, QueryTile& tile, int row, Store store) const {
    uint32_t tops[2] = {};
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i) {
      tops[i % 2] = larger_magnitudes<T>(tops[i % 2], words_[half][i / 4][i % 4]);
    }
    const Gain gain =
        Gain::for_largest(quad_max(larger_half<T>(larger_magnitudes<T>(tops[0], tops[1]))));
    const uint32_t own = QueryTile::offset(row, threadIdx.x % 4 / 2) + threadIdx.x % 2 * 8;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      float values[8];
#pragma unroll
      for (int i = 0; i < 4; ++i) gain.apply<T>(words_[half][step][i], values + 2 * i);
      store(tile.bytes + QueryTile::moved(own, 0, 2 * step), values);
    }
    return gain;
  }

  __device__ void widen() {
#pragma unroll
    for (int i = 0; i < Halves * kSteps; ++i) {
      uint32_t (&w)[4] = words_[i / kSteps][i % kSteps];
      const uint2 low = widen_e4m3(w[0]), high = widen_e4m3(w[1]);
      w[0] = low.x, w[1] = low.y, w[2] = high.x, w[3] = high.y;
    }
  }

  uint32_t words_[Halves][kSteps][4] = {};
};

}  // namespace ebbtide::attention
