// Rows of a head's state in a warp's registers, with their loads and stores.
#pragma once

#include <cfloat>

#include "common/numeric.cuh"
#include "common/rounding.cuh"
#include "mamba/geometry.h"

namespace ebbtide::mamba {

// Where a head's state is stored. `states` is null if there is no such state.
struct StateRef {
  char* states = nullptr;
  char* scales = nullptr;  // of an int16 state
  int64_t scale_stride = 0;

  __device__ static StateRef in(const Pool& pool, int slot, int token, int head) {
    if (slot < 0) return {};
    return {pool.states.at(slot, token, head),
            pool.scales ? pool.scales.at(slot, token, head) : nullptr, pool.scales.stride[3]};
  }

  __device__ float& scale(int row) const {
    return *reinterpret_cast<float*>(scales + row * scale_stride);
  }
};

// A row's lanes take its vectors of kVector values round-robin. Values past dstate or dim are zeros
// that are never loaded or stored.
template <int Bytes, TileShape Shape>
class Rows {
 public:
  static constexpr int kBytes = Bytes;  // the size of a stored value
  static constexpr TileShape kShape = Shape;
  static constexpr int kDepth = Shape.depth, kLanes = Shape.lanes;
  static constexpr int kValues = Shape.width / kLanes;
  static constexpr int kVector = kValues < 16 / Bytes ? kValues : 16 / Bytes;
  static_assert(kVector % 4 == 0 && kStateSizeStep % kVector == 0);

  float values[kDepth][kValues];

  __device__ Rows(const Update& p, int first_row) : p_(p), first_row_(first_row) {}

  __device__ static unsigned lane() { return threadIdx.x % kLanes; }
  __device__ int row(int d) const {
    return first_row_ + threadIdx.x % kWarpSize / kLanes * kDepth + d;
  }
  __device__ static int channel(int i) {
    return (i / kVector * kLanes + lane()) * kVector + i % kVector;
  }
  __device__ bool has_row(int d) const { return row(d) < p_.sizes.dim; }
  __device__ bool has_value(int i) const {
    return p_.sizes.dstate == Shape.width || channel(i) < p_.sizes.dstate;
  }

  __device__ void assume_all_present() const {
#pragma unroll
    for (int d = 0; d < kDepth; ++d) __builtin_assume(row(d) < p_.sizes.dim);
  }

  // Starts the loads, which stay in flight until unpack().
  __device__ void fetch(const StateRef& ref) {
    fetch_with(ref, ref.states,
               [](Words& words, const char* vector) { ptx::load_streaming(words, vector); });
  }

  // The same from shared memory, where `copy` holds the state's rows from `first_copied` on.
  __device__ void fetch_copy(const StateRef& ref, const char* copy, int first_copied) {
    struct alignas(sizeof(Words)) Aligned {
      Words words;
    };
    fetch_with(ref, copy - first_copied * row_bytes(), [](Words& words, const char* address) {
      const Aligned vector = *reinterpret_cast<const Aligned*>(address);
#pragma unroll
      for (int w = 0; w < kWords; ++w) words[w] = vector.words[w];
    });
  }

  __device__ void unpack() {
    with_type([&]<typename State>() { unpack_as<State>(); });
  }

  template <typename State>
  __device__ void unpack_as() {
    for_each_vector([&](int d, int i) {
#pragma unroll
      for (int w = 0; w < kWords; ++w) {
        const uint32_t word = words_[d][i / kVector][w];
        float* own = values[d] + i + w * kPerWord;
        if constexpr (std::is_same_v<State, int16_t>) {
          own[0] = scales_[d] * static_cast<int16_t>(word);
          own[1] = scales_[d] * static_cast<int16_t>(word >> 16);
        } else {
          ebbtide::unpack<State>(word, own);
        }
      }
    });
  }

  // `rng_id` goes into the Philox counter, and must differ for all states that share a seed.
  __device__ void store(const StateRef& ref, uint3 rng_id) const {
    with_type([&]<typename State>() {
      if constexpr (std::is_same_v<State, int16_t>) {
        return store_quantised(ref);
      } else {
        if constexpr (Bytes == 2) {
          if (p_.rounding.seed) return store_stochastically<State>(ref, rng_id);
        }
        store_as<State>(ref);
      }
    });
  }

  // Rounds to nearest.
  template <typename State>
  __device__ void store_as(const StateRef& ref) const {
    store_with(ref, [&](Words& words, int d, int i) {
#pragma unroll
      for (int w = 0; w < kWords; ++w) words[w] = pack<State>(values[d] + i + w * kPerWord);
    });
  }

 private:
  static constexpr int kPerWord = 4 / Bytes, kWords = kVector / kPerWord;
  using Words = uint32_t[kWords];

  __device__ int row_bytes() const { return p_.sizes.dstate * Bytes; }
  // The byte offset of the lane's first vector. offset() leads from there to its others.
  __device__ unsigned own_offset() const { return row(0) * row_bytes() + channel(0) * Bytes; }
  __device__ int offset(int d, int i) const { return d * row_bytes() + i * kLanes * Bytes; }

  template <typename Run>
  __device__ void with_type(Run run) const {
    if constexpr (Bytes == 4) {
      run.template operator()<float>();
    } else if (p_.pool.scales) {
      run.template operator()<int16_t>();
    } else if (p_.pool.states.dtype == DType::kFloat16) {
      run.template operator()<__half>();
    } else {
      run.template operator()<__nv_bfloat16>();
    }
  }

  template <typename Visit>
  __device__ static void for_each_vector(Visit visit) {
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
#pragma unroll
      for (int i = 0; i < kValues; i += kVector) visit(d, i);
    }
  }

  template <typename Load>
  __device__ void fetch_with(const StateRef& ref, const char* states, Load load) {
    for_each_vector([&](int d, int i) {
#pragma unroll
      for (int w = 0; w < kWords; ++w) words_[d][i / kVector][w] = 0;
      scales_[d] = 0.f;
    });
    if (!ref.states) return;
    const char* own = states + own_offset();
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      if (!has_row(d)) break;
#pragma unroll
      for (int i = 0; i < kValues; i += kVector) {
        if (has_value(i)) load(words_[d][i / kVector], own + offset(d, i));
      }
      if (Bytes == 2 && ref.scales) scales_[d] = ref.scale(row(d));
    }
  }

  template <typename Pack>
  __device__ void store_with(const StateRef& ref, Pack pack_vector) const {
    char* own = ref.states + own_offset();
    for_each_vector([&](int d, int i) {
      Words words;
      pack_vector(words, d, i);
      if (has_row(d) && has_value(i)) ptx::store_words(own + offset(d, i), words);
    });
  }

  // A value's random bits depend on where it is in the state, and not on the tile's shape.
  template <typename State>
  __device__ void store_stochastically(const StateRef& ref, uint3 rng_id) const {
    store_with(ref, [&](Words& words, int d, int i) {
      const unsigned eighth = (row(d) * kMaxStateSize + channel(i)) / 8;
      const uint4 bits = random_bits(p_.rounding, {eighth, rng_id.x, rng_id.y, rng_id.z});
      const bool upper = kVector == 4 && channel(i) % 8;
      const uint32_t random[4] = {upper ? bits.z : bits.x, upper ? bits.w : bits.y, bits.z, bits.w};
#pragma unroll
      for (int w = 0; w < kWords; ++w)
        words[w] = pack_stochastically<State>(values[d] + i + 2 * w, random[w]);
    });
  }

  // Magnitudes are compared as integers, so that a NaN reaches the scale.
  __device__ void store_quantised(const StateRef& ref) const {
    float inverses[kDepth];
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      unsigned most = 0;
#pragma unroll
      for (int i = 0; i < kValues; ++i)
        most = max(most, __float_as_uint(values[d][i]) & 0x7fffffff);
#pragma unroll
      for (int step = kLanes / 2; step > 0; step /= 2)
        most = max(most, __shfl_xor_sync(kAllLanes, most, step));
      float scale = __uint_as_float(most) * (1.f / INT16_MAX);
      if (scale < FLT_MIN) scale = 1.f;
      if (lane() == 0 && has_row(d)) ref.scale(row(d)) = scale;
      inverses[d] = __fdividef(1.f, scale);
    }
    store_with(ref, [&](Words& words, int d, int i) {
      const auto level = [&](int j) -> uint32_t {
        return __float2int_rn(values[d][j] * inverses[d]);
      };
#pragma unroll
      for (int w = 0; w < kWords; ++w)
        words[w] = (level(i + 2 * w) & 0xffff) | level(i + 2 * w + 1) << 16;
    });
  }

  const Update& p_;
  const int first_row_;
  Words words_[kDepth][kValues / kVector];
  float scales_[kDepth];
};

// Shared memory for `Count` rows, which one bulk copy fills.
template <typename Rows, int Count>
struct RowBuffer {
  alignas(128) char bytes[Count * Rows::kShape.width * Rows::kBytes];
  ptx::Mbarrier full;

  // One thread calls this. The barrier's phase completes even if there is nothing to copy.
  __device__ void fill(const Sizes& sizes, const StateRef& source, int first_row) {
    const int row_bytes = sizes.dstate * Rows::kBytes;
    const int size = min(Count, sizes.dim - first_row) * row_bytes;
    if (!source.states || size <= 0) return full.arrive();
    full.expect_bytes(size);
    full.bulk_copy(bytes, source.states + first_row * row_bytes, size);
  }
};

}  // namespace ebbtide::mamba
