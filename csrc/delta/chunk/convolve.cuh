// The conv of a chunk's q, k and v, in place in the ring. A preparing warp does this first.
#pragma once

#include "delta/chunk/shared.cuh"
#include "delta/chunk/work.cuh"

namespace ebbtide::delta::chunk {

// All preparing threads, which `thread` counts. The head's channels must be this CTA's alone.
template <typename Ring>
__device__ inline void stage_conv(Ring& ring, const Params& p, const Conv& conv,
                                  const Prompt& prompt, int head, int thread) {
  static_assert(Ring::kPreparers * wgmma::kThreads == kHeadDim && kHeadDim == kRowChannels);
  ConvStager stagers[kConvInputs];
#pragma unroll
  for (int input = 0; input < kConvInputs; ++input) {
    stagers[input].fetch_weights(conv, (input * p.key_heads + head) * kHeadDim + thread);
    stagers[input].fetch_history(p, conv, prompt);
  }
#pragma unroll
  for (int input = 0; input < kConvInputs; ++input) {
    stagers[input].stage_weights(conv, ring.conv[input], thread);
    stagers[input].stage_history(p, conv, prompt, ring.conv[input], thread);
  }
  ptx::named_barrier(kAllPreparers, kHeadDim);
}

// The tokens before the chunk come from global memory, since their stage no longer has them.
template <typename Ring>
__device__ inline void convolve_chunk(Ring& ring, const Params& p, const Work<kConvTokens>& work,
                                      int chunk) {
  using Tile = KeyTile<kConvTokens>;
  static_assert(sizeof(ring.stages[0].v) == sizeof(Tile), "a whole head's values are laid out so");
  const auto place = ring[chunk];
  const Span span = work.walk[chunk];
  const int offset = span.first_token - work.walk.sequence.first_token;
  const uint32_t own = Tile::offset(0, lane_index() / 2) + lane_index() % 2 * sizeof(Quad<Bf16>);
  place.wait(&StageBarriers::keys_loaded);
  place.wait(&StageBarriers::values_loaded);
#pragma unroll 1
  for (int input = 0; input < kConvInputs; ++input) {
    const auto pick = [&](auto q, auto k, auto v) { return input == 0 ? q : input == 1 ? k : v; };
    const int token = span.first_token, head = work.key_head;
    const char* row = pick(p.q.at(token, head), p.k.at(token, head), p.v.at(token, head));
    const int64_t stride = pick(p.q.stride[0], p.k.stride[0], p.v.stride[0]);
    ConvRows<Bf16> rows;
#pragma unroll
    for (int back = 1; back <= kConvHistory; ++back) {
      const char* address = row - back * stride + lane_index() * sizeof(Quad<Bf16>);
      if (back <= offset) ptx::load_once(rows[kConvHistory - back].words, address);
    }
    char* const tile = pick(+place.stage.q.bytes, +place.stage.k.bytes, +place.stage.v[0].bytes);
    const auto at = [&](int t) -> Quad<Bf16>& {
      return *reinterpret_cast<Quad<Bf16>*>(tile + (own ^ t % 8 * 16) + t * kRowBytes);
    };
    // All at once, since a load can't pass the store of a result.
#pragma unroll
    for (int t = kConvTokens - 1; t >= 0; --t) rows[kConvHistory + t] = at(t);
    ring.conv[input].convolve(offset, rows, [&](int t, const Quad<Bf16>& quad) {
      at(t) = t < span.count ? quad : Quad<Bf16>{};
    });
  }
  __syncwarp();
}

}  // namespace ebbtide::delta::chunk
