// The recurrence of selective_state_update over a warp's rows, which all three algorithms run.
//
// Tokens go in passes of four. The scalars of one row at one token, an "item", are worked out by
// one of the row's lanes and shuffled to the others.
#pragma once

#include "mamba/time_step.cuh"
#include "mamba/update/vectors.cuh"

namespace ebbtide::mamba {

// Computes S = S * decay + input B', and the lane's partial sum of each row of S C. fours(i) gives
// the channels of B and C for the lane's state values from i on.
template <typename Rows, int Depth, typename GetFours>
__device__ inline void advance_rows(Rows& rows, const float (&inputs)[Depth],
                                    const float (&decays)[Depth], float (&sums)[Depth],
                                    GetFours fours) {
  float2 partial[Depth] = {};
#pragma unroll
  for (int i = 0; i < Rows::kValues; i += 4) {
    const auto [b, c] = fours(i);
#pragma unroll
    for (int d = 0; d < Depth; ++d) {
      const auto advance_pair = [&](float* values, float2 b, float2 c) {
        const float2 added = ptx::mul2({inputs[d], inputs[d]}, b);
        const float2 next = ptx::fma2({values[0], values[1]}, {decays[d], decays[d]}, added);
        values[0] = next.x, values[1] = next.y;
        partial[d] = ptx::fma2(next, c, partial[d]);
      };
      advance_pair(rows.values[d] + i, {b.x, b.y}, {c.x, c.y});
      advance_pair(rows.values[d] + i + 2, {b.z, b.w}, {c.z, c.w});
    }
  }
#pragma unroll
  for (int d = 0; d < Depth; ++d) sums[d] = partial[d].x + partial[d].y;
}

// Call fetch() and prepare(), then run() once the rows and the first pass's B and C have arrived.
template <typename Rows>
class Recurrence {
 public:
  __device__ Recurrence(const Update& p, const Route& route, int head, Rows& rows,
                        SharedVectors<Rows>& vectors)
      : p_(p), route_(route), head_(head), rows_(rows), vectors_(vectors) {}

  // Starts the loads of the pass from token `first` on.
  __device__ void fetch(int first = 0) {
    first_ = first;
    fetched_ = {};
    fetched_.destination = route_.fetch_destination(p_, own_token());
    if (!has_item()) return;
    const int n = route_.sequence, token = route_.first_token + own_token(), row = own_row();
    fetched_.step.fetch(p_, p_.dt.at(n, token, head_, row), head_, row);
    fetched_.x.fetch(p_.x.at(n, token, head_, row), p_.x.dtype);
    if (p_.z) fetched_.z.fetch(p_.z.at(n, token, head_, row), p_.z.dtype);
    if (p_.d) fetched_.d.fetch(p_.d.at(head_, row), p_.d.dtype);
  }

  __device__ void prepare() {
    const float x = fetched_.x.value(p_.x.dtype), dt = fetched_.step.size(p_);
    item_ = {dt * x, is_tied() ? fetched_.step.decay(p_, dt) : dt,
             __fmul_rn(fetched_.d.value(p_.d.dtype), x),
             p_.z ? silu(fetched_.z.value(p_.z.dtype)) : 1.f,
             route_.destination(p_, own_token(), fetched_.destination)};
  }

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
        const float sum = warp_reduce_scatter<kLanes>(sums);
        if (threadIdx.x % kRun == t) y = sum;
      }
      if (has_item()) {
        char* out = p_.out.at(route_.sequence, route_.first_token + own_token(), head_, own_row());
        store_float(out, p_.out.dtype, (y + item_.skip) * item_.gate);
      }
      const int next = first_ + kPassTokens;
      if (next >= route_.length) return;
      vectors_.fetch(next), fetch(next);
      prepare(), vectors_.stage(true);
    }
  }

 private:
  static constexpr int kDepth = Rows::kDepth, kLanes = Rows::kLanes;
  static constexpr int kRun = kLanes / kDepth;  // lanes that get a row's sum, and hold its items
  static_assert(kRun >= kPassTokens);

  __device__ bool is_tied() const { return p_.a.stride[2] == 0; }
  __device__ int own_token() const { return first_ + threadIdx.x % kRun; }
  __device__ int own_row() const { return rows_.row(Rows::lane() / kRun); }
  __device__ bool has_item() const {
    return threadIdx.x % kRun < kPassTokens && own_token() < route_.length &&
           own_row() < p_.sizes.dim;
  }

  __device__ void advance(int t, float (&sums)[kDepth]) {
    float inputs[kDepth], decays[kDepth];
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      inputs[d] = __shfl_sync(kAllLanes, item_.input, d * kRun + t, kLanes);
      decays[d] = __shfl_sync(kAllLanes, item_.decay, d * kRun + t, kLanes);
    }
    if (!is_tied()) decay_each_value(decays);
    advance_rows(rows_, inputs, decays, sums, [&](int i) { return vectors_.fours(t, i); });
  }

  // Applies the decay where A differs by channel. `steps` holds the rows' step sizes, and is set to
  // 1 so that the caller decays nothing further.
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

  __device__ StateRef snapshot(int t) const {
    return StateRef::in(p_.snapshots, route_.snapshot_row, t, head_);
  }

  __device__ void store(int t, int destination) const {
    const uint3 rng_id = make_uint3(head_, route_.sequence, t);
#pragma unroll 1
    for (bool in_pool = route_.snapshot_row == kNoSlot;; in_pool = true) {
      const StateRef ref = in_pool ? StateRef::in(p_.pool, destination, 0, head_) : snapshot(t);
      if (ref.states) rows_.store(ref, rng_id);
      if (in_pool) return;
    }
  }

  // In tree verification, a token continues from the state that this warp stored for its parent.
  __device__ void return_to_parent(int t) {
    Index fetched;
    fetched.fetch(p_.routing.parents, route_.sequence, t);
    const int parent = fetched.slot_or_none(t);
    if (parent == kNoSlot) return;
    const int slot = route_.destination(p_, parent, route_.fetch_destination(p_, parent));
    const StateRef ref =
        p_.snapshots.states ? snapshot(parent) : StateRef::in(p_.pool, slot, 0, head_);
    if (!ref.states) return;
    __syncwarp();  // one lane wrote a row's scale
    rows_.fetch(ref);
    rows_.unpack();
  }

  const Update& p_;
  const Route& route_;
  const int head_;
  Rows& rows_;
  SharedVectors<Rows>& vectors_;
  int first_;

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
