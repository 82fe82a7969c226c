// B and C of a pass of tokens, in shared memory.
#pragma once

#include "mamba/update/routing.cuh"
#include "mamba/update/rows.cuh"

namespace ebbtide::mamba {

// The channels of B and C for four of a lane's state values.
struct Fours {
  float4 b, c;
};

// The first `threads` threads of a CTA stage the vectors together.
template <typename Rows>
class SharedVectors {
 public:
  static constexpr int kWidth = Rows::kShape.width;

  // The channels are in the order in which lanes read them, and are zero past dstate.
  struct Staged {
    alignas(16) float b[kPassTokens][kWidth], c[kPassTokens][kWidth];
  };

  __device__ SharedVectors(const Update& p, const Route& route, int head, Staged& staged,
                           int threads)
      : p_(p), route_(route), head_(head), staged_(staged), threads_(threads) {}

  // Starts the loads of the pass from token `first` on.
  __device__ void fetch(int first = 0) {
    first_ = first;
    fetch_channel(threadIdx.x);
  }

  // `replaces` says that other warps may still be reading an earlier pass.
  __device__ void stage(bool replaces = false) {
    if (replaces) ptx::named_barrier(kBarrier, threads_);
#pragma unroll 1
    for (int channel = threadIdx.x; channel < kWidth;) {
      const unsigned position = position_of(channel);
#pragma unroll
      for (int t = 0; t < kPassTokens; ++t) {
        staged_.b[t][position] = fetched_[t].b.value(p_.b.dtype);
        staged_.c[t][position] = fetched_[t].c.value(p_.c.dtype);
      }
      channel += threads_;
      if (channel < kWidth) fetch_channel(channel);
    }
    ptx::named_barrier(kBarrier, threads_);
  }

  // The channels of the pass's token t, for the lane's state values from i on.
  __device__ Fours fours(int t, int i) const {
    const int index = i / 4 * Rows::kLanes + Rows::lane();
    return {reinterpret_cast<const float4*>(staged_.b[t])[index],
            reinterpret_cast<const float4*>(staged_.c[t])[index]};
  }

 private:
  static constexpr int kBarrier = 1;

  __device__ static unsigned position_of(unsigned channel) {
    const unsigned vector = channel / Rows::kVector;
    const unsigned value = vector / Rows::kLanes * Rows::kVector + channel % Rows::kVector;
    return (value / 4 * Rows::kLanes + vector % Rows::kLanes) * 4 + channel % 4;
  }

  __device__ void fetch_channel(int channel) {
    const int group = p_.group_heads.divide(head_);
    const char* b = p_.b.at(route_.sequence, route_.first_token + first_, group, channel);
    const char* c = p_.c.at(route_.sequence, route_.first_token + first_, group, channel);
#pragma unroll
    for (int t = 0; t < kPassTokens; ++t, b += p_.b.stride[1], c += p_.c.stride[1]) {
      fetched_[t] = {};
      if (channel >= p_.sizes.dstate || first_ + t >= route_.length) continue;
      fetched_[t].b.fetch(b, p_.b.dtype), fetched_[t].c.fetch(c, p_.c.dtype);
    }
  }

  const Update& p_;
  const Route& route_;
  const int head_;
  Staged& staged_;
  const int threads_;
  int first_;
  struct {
    Scalar b, c;
  } fetched_[kPassTokens];
};

}  // namespace ebbtide::mamba
