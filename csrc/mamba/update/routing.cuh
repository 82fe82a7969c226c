// Reads a sequence's tokens and state slots from device memory. No value found there can lead an
// access outside its tensor.
#pragma once

#include <climits>

#include "common/sequence.cuh"
#include "mamba/params.h"

namespace ebbtide::mamba {

// An int32 or int64 index. As with Scalar, several can be fetched before the first is read.
class Index {
 public:
  __device__ explicit Index(int otherwise = kNoSlot) : low_(otherwise) {}

  template <int Rank, typename... Position>
  __device__ void fetch(const View<Rank>& view, Position... position) {
    if (!view) return;
    low_ = ptx::load_u32(view.at(position...));
    wide_ = view.dtype == DType::kInt64;
    if (wide_) high_ = ptx::load_u32(view.at(position...) + 4);
  }

  __device__ int clamped(int least, int most) const { return min(max(value(), least), most); }

  // Returns the index if it is below `count` and isn't `pad`, and otherwise kNoSlot.
  __device__ int slot_or_none(unsigned count, int pad = kNoSlot) const {
    return static_cast<unsigned>(value()) < count && value() != pad ? value() : kNoSlot;
  }

 private:
  __device__ int value() const {
    return !wide_ || high_ == low_ >> 31 ? low_ : high_ < 0 ? INT_MIN : INT_MAX;
  }

  int low_, high_ = 0;
  bool wide_ = false;
};

// A sequence's tokens, and where its states are. The constructor starts the loads.
class Route {
 public:
  __device__ Route(const Update& p, int sequence) : sequence(sequence), source_(sequence) {
    const UpdateRouting& routing = p.routing;
    Index begin(0), end(routing.tokens), accepted;
    begin.fetch(routing.cu_seqlens, sequence);
    end.fetch(routing.cu_seqlens, sequence + 1);
    accepted.fetch(routing.num_accepted, sequence);
    source_.fetch(routing.sources, sequence);  // brings the row's other slots into L1
    snapshot_row_.fetch(routing.snapshot_rows, sequence);
    if (routing.num_accepted) {
      source_.fetch(routing.sources, sequence, accepted.clamped(1, routing.source_columns) - 1);
    }
    first_token = begin.clamped(0, routing.tokens);
    length = end.clamped(first_token, routing.tokens) - first_token;
  }

  // Waits for the loads of the slots, and checks them.
  __device__ void find_slots(const Update& p) {
    const UpdateRouting& routing = p.routing;
    source = source_.slot_or_none(p.pool.slots, routing.sources ? routing.pad_slot : kNoSlot);
    if (!routing.snapshot_rows) snapshot_row_ = Index(source);
    snapshot_row = source == kNoSlot ? kNoSlot : snapshot_row_.slot_or_none(p.snapshots.slots);
  }

  // Starts the load of token t's destination.
  __device__ Index fetch_destination(const Update& p, int t) const {
    Index destination;
    if (t < length) destination.fetch(p.routing.destinations, sequence, t);
    return destination;
  }

  // The slot of the pool that takes the state after token t.
  __device__ int destination(const Update& p, int t, const Index& fetched) const {
    const UpdateRouting& routing = p.routing;
    const bool stored = routing.updates_pool && (routing.slot_per_token || t == length - 1);
    if (!stored || source == kNoSlot) return kNoSlot;
    return routing.destinations ? fetched.slot_or_none(p.pool.slots, routing.pad_slot) : source;
  }

  const int sequence;
  int first_token, length;
  int source;  // kNoSlot for padding, which starts from zeros and stores nothing
  int snapshot_row;

 private:
  Index source_, snapshot_row_;
};

// Whether the CTA has work. An overlong sequence gets NaN, from the first CTA of each head.
__device__ inline bool has_work(const Update& p, const Route& route, int head) {
  if (route.length <= p.routing.max_length) return route.length > 0;
  if (blockIdx.x > 0) return false;
#pragma unroll 1
  for (int t = 0; t < route.length; ++t) {
#pragma unroll 1
    for (int row = threadIdx.x; row < p.sizes.dim; row += blockDim.x) {
      store_float(p.out.at(route.sequence, route.first_token + t, head, row), p.out.dtype,
                  not_a_number());
    }
  }
  return false;
}

}  // namespace ebbtide::mamba
