// The recurrence of selective_state_update over a warp's rows, which all three algorithms run.
//
// Tokens go in passes of four. The CTA stages a pass's B and C in shared memory. What belongs to a
// row and a token is worked out once, by one of the row's lanes, and shuffled to the others.
#pragma once

#include "mamba/routing.cuh"
#include "mamba/rows.cuh"
#include "mamba/time_step.cuh"

namespace ebbtide::mamba {

// B and C of a pass, zero past dstate, in the order in which lanes read them four at a time.
template <typename Rows>
struct StagedPass {
  static constexpr int kWidth = Rows::kShape.width;
  alignas(16) float b[kPassTokens][kWidth], c[kPassTokens][kWidth];

  __device__ static unsigned position_of(unsigned channel) {
    const unsigned piece = channel / Rows::kPiece;
    const unsigned value = piece / Rows::kLanes * Rows::kPiece + channel % Rows::kPiece;
    return (value / 4 * Rows::kLanes + piece % Rows::kLanes) * 4 + channel % 4;
  }

  // The four that meet a lane's values from i on.
  __device__ static float4 four(const float* vector, int i) {
    return reinterpret_cast<const float4*>(vector)[i / 4 * Rows::kLanes + Rows::lane()];
  }
};

// For the first `threads` threads of a CTA: fetch(), stage(), and run() once the rows are there.
template <typename Rows>
class Recurrence {
 public:
  __device__ Recurrence(const Update& p, const Route& route, int head, Rows& rows,
                        StagedPass<Rows>& staged, int threads)
      : p_(p), route_(route), head_(head), rows_(rows), staged_(staged), threads_(threads) {}

  // Starts the loads of the pass from token `first` on. B and C may be staged already.
  __device__ void fetch(int first = 0, bool with_vectors = true) {
    first_ = first, with_vectors_ = with_vectors;
    fetch_vectors(with_vectors ? threadIdx.x : kWidth);
    fetched_ = {};
    fetched_.destination = route_.fetch_destination(p_, own_token());
    if (!has_item()) return;
    const int n = route_.sequence, token = route_.first_token + own_token(), row = own_row();
    fetched_.step.fetch(p_, p_.dt.at(n, token, head_, row), head_, row);
    fetched_.x.fetch(p_.x.at(n, token, head_, row), p_.x.dtype);
    if (p_.z) fetched_.z.fetch(p_.z.at(n, token, head_, row), p_.x.dtype);
    if (p_.d) fetched_.d.fetch(p_.d.at(head_, row), p_.d.dtype);
  }

  // `replaces` says that other warps may still be reading an earlier pass.
  __device__ void stage(bool replaces = false) {
    const float x = fetched_.x.value(p_.x.dtype), dt = fetched_.step.size(p_);
    item_ = {dt * x, is_tied() ? fetched_.step.decay(p_, dt) : dt, fetched_.d.value(p_.d.dtype) * x,
             p_.z ? silu(fetched_.z.value(p_.x.dtype)) : 1.f,
             route_.destination(p_, own_token(), fetched_.destination)};
    if (!with_vectors_) return;
    if (replaces) ptx::named_barrier(kBarrier, threads_);
#pragma unroll 1
    for (int channel = threadIdx.x; channel < kWidth;) {
      const unsigned position = staged_.position_of(channel);
#pragma unroll
      for (int t = 0; t < kPassTokens; ++t) {
        staged_.b[t][position] = vectors_[t].b.value(p_.x.dtype);
        staged_.c[t][position] = vectors_[t].c.value(p_.x.dtype);
      }
      channel += threads_;
      if (channel < kWidth) fetch_vectors(channel);
    }
    ptx::named_barrier(kBarrier, threads_);
  }

  template <bool OnePass = false>
  __device__ void run() {
#pragma unroll 1
    for (;;) {
      const int count = min(kPassTokens, route_.length - first_);
      float y = 0.f;
#pragma unroll 1
      for (int t = 0; t < count; ++t) {
        if (p_.routing.parents) return_to_parent(first_ + t);
        float sums[kDepth];
        advance(t, sums);
        store(first_ + t, __shfl_sync(kAllLanes, item_.destination, t));
        const float sum = scattered_sums<kLanes>(sums);
        if (threadIdx.x % kRun == t) y = sum;
      }
      if (has_item()) {
        char* out = p_.out.at(route_.sequence, route_.first_token + own_token(), head_, own_row());
        store_float(out, p_.x.dtype, (y + item_.skip) * item_.gate);
      }
      if (OnePass || first_ + kPassTokens >= route_.length) return;
      fetch(first_ + kPassTokens);
      stage(true);
    }
  }

 private:
  static constexpr int kWidth = Rows::kShape.width, kDepth = Rows::kDepth, kLanes = Rows::kLanes;
  static constexpr int kRun = kLanes / kDepth;  // lanes that get a row's sum, and hold its items
  static constexpr int kBarrier = 1;
  static_assert(kRun >= kPassTokens);

  __device__ bool is_tied() const { return p_.a.stride[2] == 0; }
  __device__ int own_token() const { return first_ + threadIdx.x % kRun; }
  __device__ int own_row() const { return rows_.row(Rows::lane() / kRun); }
  __device__ bool has_item() const {
    return threadIdx.x % kRun < kPassTokens && own_token() < route_.length &&
           own_row() < p_.sizes.dim;
  }

  __device__ void fetch_vectors(int channel) {
    const int group = p_.group_heads.divide(head_);
    const char* b = p_.b.at(route_.sequence, route_.first_token + first_, group, channel);
    const char* c = p_.c.at(route_.sequence, route_.first_token + first_, group, channel);
#pragma unroll
    for (int t = 0; t < kPassTokens; ++t, b += p_.b.stride[1], c += p_.c.stride[1]) {
      vectors_[t] = {};
      if (channel >= p_.sizes.dstate || first_ + t >= route_.length) continue;
      vectors_[t].b.fetch(b, p_.x.dtype), vectors_[t].c.fetch(c, p_.x.dtype);
    }
  }

  // S = S * decay + dt x B', and each row's share of S C.
  __device__ void advance(int t, float (&sums)[kDepth]) {
    float inputs[kDepth], decays[kDepth];
    float2 partial[kDepth] = {};
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      inputs[d] = __shfl_sync(kAllLanes, item_.input, d * kRun + t, kLanes);
      decays[d] = __shfl_sync(kAllLanes, item_.decay, d * kRun + t, kLanes);
    }
    if (!is_tied()) decay_each_value(decays);
#pragma unroll
    for (int i = 0; i < Rows::kValues; i += 4) {
      const float4 b = staged_.four(staged_.b[t], i), c = staged_.four(staged_.c[t], i);
#pragma unroll
      for (int d = 0; d < kDepth; ++d) {
        const auto advance_pair = [&](float* values, float2 b, float2 c) {
          const float2 added = ptx::mul2({inputs[d], inputs[d]}, b);
          const float2 next = ptx::fma2({values[0], values[1]}, {decays[d], decays[d]}, added);
          values[0] = next.x, values[1] = next.y;
          partial[d] = ptx::fma2(next, c, partial[d]);
        };
        advance_pair(rows_.values[d] + i, {b.x, b.y}, {c.x, c.y});
        advance_pair(rows_.values[d] + i + 2, {b.z, b.w}, {c.z, c.w});
      }
    }
#pragma unroll
    for (int d = 0; d < kDepth; ++d) sums[d] = partial[d].x + partial[d].y;
  }

  // For an A that differs by channel. Takes the rows' step sizes, and leaves decays of 1.
  __device__ void decay_each_value(float (&steps)[kDepth]) {
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      const char* row = p_.a.at(head_, rows_.row(d));
#pragma unroll
      for (int i = 0; i < Rows::kValues; ++i) {
        Scalar a;
        if (rows_.has_row(d) && rows_.has_value(i))
          a.fetch(row + Rows::channel(i) * p_.a.stride[2], p_.a.dtype);
        rows_.values[d][i] *= decay_from_log(a.value(p_.a.dtype) * steps[d]);
      }
      steps[d] = 1.f;
    }
  }

  __device__ Place snapshot(int t) const {
    return Place::in(p_.snapshots, route_.snapshot_row, t, head_);
  }

  __device__ void store(int t, int destination) const {
    const uint3 name = make_uint3(head_, route_.sequence, t);
#pragma unroll 1
    for (bool in_pool = route_.snapshot_row == kNoSlot;; in_pool = true) {
      const Place place = in_pool ? Place::in(p_.pool, destination, 0, head_) : snapshot(t);
      if (place.states) rows_.store(place, name);
      if (in_pool) return;
    }
  }

  // A token of a tree goes on from the state that this warp stored for its parent.
  __device__ void return_to_parent(int t) {
    Index fetched;
    fetched.fetch(p_.routing.parents, route_.sequence, t);
    const int parent = fetched.among(t);
    if (parent == kNoSlot) return;
    const int slot = route_.destination(p_, parent, route_.fetch_destination(p_, parent));
    const Place place = p_.snapshots.states ? snapshot(parent) : Place::in(p_.pool, slot, 0, head_);
    if (!place.states) return;
    __syncwarp();  // one lane wrote a row's scale
    rows_.fetch(place);
    rows_.unpack();
  }

  const Update& p_;
  const Route& route_;
  const int head_;
  Rows& rows_;
  StagedPass<Rows>& staged_;
  const int threads_;
  int first_;
  bool with_vectors_;

  struct {
    Scalar b, c;
  } vectors_[kPassTokens];
  struct {
    TimeStep step;
    Scalar x, z, d;
    Index destination{kNoSlot};
  } fetched_;
  struct {
    float input;
    float decay;  // the step size, where A differs by channel
    float skip, gate;
    int destination;
  } item_;
};

}  // namespace ebbtide::mamba
