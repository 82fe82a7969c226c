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

  __device__ void finish(int chunk) {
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
    float factors[kPasses];
    find_factors(factors, handle.stage, t);

    char* out = row(p_.out, span.first_token + t) + channel * p_.out.stride[3];
    Values weights;
#pragma unroll
    for (int i = 0; i < kChannels; ++i) weights[i] = ring_.norm.weights[channel + i];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass, out += kPassTokens * p_.out.stride[0]) {
      Values values;
      read(values, handle.stage, t + pass * kPassTokens);
      scale(values, factors[pass], weights, z[pass]);
      write(out, values, pass * kPassTokens < left);
    }
    arrive_as_warp(ring_.norm.emptied(chunk));
  }

 private:
  // The RMS norm's factor for each of the lane's tokens, which start at `t`. Where squares
  // overflow, they are taken again of scaled values. Both CTAs get the same sums, so they agree on
  // that.
  __device__ void find_factors(float (&factors)[kPasses], const Stage& stage, int t) {
    float squares[kPasses];
    sum_squares(squares, stage, t, 1.f);
    bool overflowed = false;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      overflowed |= squares[pass] == INFINITY;
      factors[pass] = rsqrtf(squares[pass] * (1.f / kHeadDim) + norm_.eps);
    }
    if (!__any_sync(kAllLanes, overflowed)) [[likely]]
      return;
    sum_squares(squares, stage, t, kNormShrink);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (factors[pass] == 0) factors[pass] = kNormShrink * rsqrtf(squares[pass] / kHeadDim);
    }
  }

  // Sums over the whole head, of its values times `unit`.
  __device__ void sum_squares(float (&squares)[kPasses], const Stage& stage, int t, float unit) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      Values values;
      read(values, stage, t + pass * kPassTokens);
      float own = 0;
#pragma unroll
      for (float value : values) own += (unit * value) * (unit * value);
      squares[pass] = warp_reduce_sum<kRowLanes>(own);
    }
    __syncwarp();  // also makes the compiler reload the values, since holding them would spill
    add_other_half(squares);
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
