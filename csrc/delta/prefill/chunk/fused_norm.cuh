// The gated RMS norm, fused into the chunked kernel between the ring and global memory.
//
// A preparer warp normalises 16 tokens of a stage's outputs, just before it prepares that stage's
// next chunk. The two CTAs of a head exchange their sums of squares.
#pragma once

#include "delta/gates.cuh"
#include "delta/prefill/chunk/shared.cuh"
#include "delta/prefill/chunk/work.cuh"

namespace ebbtide::delta::chunk {

// Every preparer thread must call this. `thread` is its index among them.
template <typename Ring>
__device__ inline void stage_norm_weights(Ring& ring, const Norm& norm, int thread) {
  if (thread < kHeadDim) {
    Scalar weight;
    weight.fetch(norm.weight.at(thread), norm.weight.dtype);
    const float divisor = norm.out_scale ? *norm.out_scale : 1.f;
    ring.norm.weights[thread] = __fdividef(weight.value(norm.weight.dtype), divisor);
  }
  ptx::named_barrier(kAllPreparers, Ring::kPreparers * wgmma::kThreads);
}

template <typename Ring>
class Normaliser {
  using Stage = typename Ring::Stage;
  static constexpr int kChannels = 8;  // channels that a lane takes of one token in each pass
  static constexpr int kRowLanes = kHalfDim / kChannels;
  static constexpr int kPassTokens = kWarpSize / kRowLanes, kPasses = kBlock / kPassTokens;
  using Values = float[kChannels];

 public:
  // `warp` is the index among all preparer warps.
  __device__ Normaliser(Ring& ring, const Params& p, const Norm& norm,
                        const Work<Stage::kTokens>& work, int warp)
      : ring_(ring), p_(p), norm_(norm), work_(work), warp_(warp) {}

  // Prefetches z into L2, one trip round the ring before finish() needs it.
  __device__ void prefetch(int chunk) const {
    const Span span = work_.range[chunk];
    const int t = min(first_token() + lane_index() % kBlock, span.count - 1);
    ptx::prefetch_l2(row(norm_.z, span.first_token + t) + work_.first_half * kRowBytes);
  }

  // Normalises a chunk, and again with scaled values where the squares overflowed. Both CTAs get
  // the same sums, so they agree on whether to repeat the exchange.
  __device__ void finish(int chunk) {
    const unsigned overflowed = normalise<false>(chunk, ~0u);
    if (__any_sync(kAllLanes, overflowed)) [[unlikely]]
      normalise<true>(chunk, overflowed);
    arrive_as_warp(ring_.norm.emptied(chunk));
  }

 private:
  // Writes the lane's tokens that the bit mask `passes` selects. Returns a mask of those that it
  // left out because their squares overflowed.
  template <bool Shrunk>
  __device__ unsigned normalise(int chunk, unsigned passes) {
    constexpr float kUnit = Shrunk ? kNormShrink : 1.f;
    const auto handle = ring_[chunk];
    const Span span = work_.range[chunk];
    const int t = first_token() + lane_index() / kRowLanes, left = span.count - t;
    const int channel = work_.first_half * kHalfDim + lane_index() % kRowLanes * kChannels;
    const char* gates = row(norm_.z, span.first_token + t) + channel * sizeof(Bf16);
    Fragment z[kPasses] = {};
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass, gates += kPassTokens * norm_.z.stride[0]) {
      if (pass * kPassTokens < left) ptx::load_streaming(z[pass], gates);
    }

    handle.wait(&StageBarriers::scanned);
    float squares[kPasses] = {};
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      Values values;
      read(values, handle.stage, t + pass * kPassTokens);
#pragma unroll
      for (float value : values) squares[pass] += (kUnit * value) * (kUnit * value);
      squares[pass] = warp_reduce_sum<kRowLanes>(squares[pass]);
    }
    __syncwarp();  // also makes the compiler reload the values, since holding them would spill
    add_other_half(squares);

    char* out = row(p_.out, span.first_token + t) + channel * p_.out.stride[3];
    unsigned overflowed = 0;
    Values weights;
#pragma unroll
    for (int i = 0; i < kChannels; ++i) weights[i] = ring_.norm.weights[channel + i];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass, out += kPassTokens * p_.out.stride[0]) {
      Values values;
      read(values, handle.stage, t + pass * kPassTokens);
      const float factor =
          kUnit * rsqrtf(squares[pass] * (1.f / kHeadDim) + (Shrunk ? 0.f : norm_.eps));
      if (!Shrunk && factor == 0) overflowed |= 1 << pass;
      scale(values, factor, weights, z[pass]);
      write(out, values, pass * kPassTokens < left && (passes & ~overflowed) >> pass & 1);
    }
    return overflowed;
  }

  __device__ int first_token() const { return warp_ % kWarpgroupWarps * kBlock; }

  __device__ char* row(const View<4>& tensor, int token) const {
    return tensor.at(token, work_.key_head, work_.member);
  }

  __device__ static void read(Values& values, const Stage& stage, int t) {
    const auto& tile = stage.v[0];
    const uint4 words =
        *reinterpret_cast<const uint4*>(tile.bytes + tile.offset(t, lane_index() % kRowLanes));
    widen<Bf16>(values, {words.x, words.y, words.z, words.w});
  }

  // Adds the sums of squares from the head's other CTA. A warp sends again only after it has read
  // what it received, so two alternating buffers are never overrun.
  __device__ void add_other_half(float (&squares)[kPasses]) {
    auto& buffer = ring_.norm.buffers[warp_][exchanges_ % 2];
    float4& theirs = buffer.squares[lane_index() / kRowLanes];
    if (lane_index() == 0) buffer.barrier.expect_bytes(sizeof(buffer.squares));
    if (lane_index() % kRowLanes == 0) {
      buffer.barrier.send({squares[0], squares[1], squares[2], squares[3]}, &theirs.x,
                          work_.first_half ^ 1);
    }
    buffer.barrier.wait(exchanges_++ / 2);
    squares[0] += theirs.x, squares[1] += theirs.y, squares[2] += theirs.z, squares[3] += theirs.w;
  }

  __device__ void scale(Values& values, float factor, const Values& weights,
                        const Fragment& z_words) const {
    Values z;
    widen<Bf16>(z, z_words);
#pragma unroll
    for (int i = 0; i < kChannels; ++i)
      values[i] *= factor * weights[i] * gate_of<fast_sigmoid>(norm_, z[i]);
  }

  __device__ void write(char* out, const Values& x, bool wanted) const {
    Fragment as_bf16;
    round_to<Bf16>(as_bf16, [&](int i) { return x[i]; });
    const uint32_t as_fp8[2] = {narrow_to_e4m3({x[0], x[1], x[2], x[3]}),
                                narrow_to_e4m3({x[4], x[5], x[6], x[7]})};
    ptx::store_words_if(wanted && norm_.out_scale, out, as_fp8);
    ptx::store_words_if(wanted && !norm_.out_scale, out, as_bf16);
  }

  Ring& ring_;
  const Params& p_;
  const Norm& norm_;
  const Work<Stage::kTokens>& work_;
  const int warp_;
  unsigned exchanges_ = 0;
};

}  // namespace ebbtide::delta::chunk
