// What every attention kernel does with a query row: find it, read it, and write its result.
#pragma once

#include "attention/params.h"
#include "common/numeric.cuh"
#include "common/packed.cuh"

namespace ebbtide::attention {

constexpr float kNoLogit = -1e30f;  // a finite softmax reference below every logit

// A sequence's lengths. They come from device memory, so they are clamped to the tensors' extents.
struct Sequence {
  int index, first_token, tokens, keys;

  __device__ Sequence(const Params& p, int index) : index(index) {
    const int length = load_index(p.seq_lens.at(index));
    const int first = p.cu_seqlens ? load_index(p.cu_seqlens.at(index)) : index;
    const int end = p.cu_seqlens ? load_index(p.cu_seqlens.at(index + 1)) : index + 1;
    keys = min(max(length, 0), p.max_keys), first_token = min(max(first, 0), p.tokens);
    tokens = min(max(end, first_token), p.tokens) - first_token;
  }

  __device__ Rows rows(const Params& p, int kv_head, int tile, int tile_rows) const {
    const int first = tile * tile_rows;
    const int count = min(tile_rows, tokens * p.group.value - first);
    return {index, kv_head, first_token, keys - tokens, keys, first, count};
  }
};

// The keys that any row of a tile from `first` to `last` sees.
__device__ inline Range keys_seen(const Params& p, const Rows& rows, int first, int last) {
  const auto position = [&](int row) {
    return rows.first_position + p.group.quotient(rows.first + row);
  };
  return p.window.seen(position(first), position(last), rows.keys);
}

__device__ inline void read_scales(const Params& p, Work& work) {
  const auto read = [&](const View<1>& scales) {
    return scales ? *reinterpret_cast<const float*>(scales.at(work.rows.kv_head)) : 1.f;
  };
  work.logit_scale = p.scale * kLog2e * read(p.q_scale) * read(p.k_scale);
  work.value_scale = read(p.v_scale);
}

__device__ inline float soft_capped(const Params& p, float logit) {
  const float cap = p.softcap * kLog2e, x = __fdividef(logit, cap);
  const float far = cap - __fdividef(2 * cap, ptx::exp2(2 * kLog2e * x) + 1);
  // `far` loses its precision to cancellation near 0, so a series for tanh takes over there.
  return fabsf(x) < 1.f / 32 ? logit * fmaf(x, x * (-1.f / 3), 1) : far;
}

struct Row {
  int token, head;

  __device__ Row(const Params& p, const Rows& rows, int row) {
    token = rows.first_token + p.group.quotient(rows.first + row);
    head = rows.kv_head * p.group.value + p.group.remainder(rows.first + row);
  }

  // The factor that turns the row's weighted sum of values into its output.
  __device__ float normaliser(const Params& p, const Work& work, float reference, float sum,
                              bool write_lse) const {
    float factor = work.value_scale;
    if (p.sinks) {
      Scalar raw;
      raw.fetch(p.sinks.at(head), p.sinks.dtype);
      const float sink = raw.value(p.sinks.dtype) * kLog2e, top = fmaxf(sink, reference);
      const float shrink = exp2f(reference - top);
      factor *= shrink, sum = sum * shrink + exp2f(sink - top), reference = top;
    }
    if (p.lse && write_lse) {
      *reinterpret_cast<float*>(p.lse.at(token, head)) = (reference + log2f(sum)) * (1 / kLog2e);
    }
    return sum == 0 ? 0 : __fdividef(factor, sum);
  }

  __device__ char* output(const Params& p, int column) const {
    return p.out.at(token, head) + 2 * column;
  }
};

__device__ inline uint32_t pack_output(const Params& p, float first, float second) {
  const float values[2] = {first, second};
  return p.out.dtype == DType::kFloat16 ? pack<__half>(values) : pack<__nv_bfloat16>(values);
}

__device__ inline void store_output(const Params& p, char* address, float2 values) {
  ptx::store_words(address, {pack_output(p, values.x, values.y)});
}

__device__ inline void store_output(const Params& p, char* address, float4 values) {
  ptx::store_words(address,
                   {pack_output(p, values.x, values.y), pack_output(p, values.z, values.w)});
}

template <typename T>
__device__ inline T warp_inclusive_sum(T value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const T earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (threadIdx.x % kWarpSize >= distance) value += earlier;
  }
  return value;
}

}  // namespace ebbtide::attention
