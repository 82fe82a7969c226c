// Ping-pong scheduling: the consumers take turns to start their WGMMAs, so that one's products
// overlap the others' softmax.
#pragma once

#include "common/numeric.cuh"
#include "common/wgmma.cuh"

namespace ebbtide::attention {

template <int Consumers>
struct Turns {
  const int own = warp_index() / 4 - 1;  // the consumer's index

  __device__ Turns() {
    if (own == Consumers - 1) pass();
  }

  __device__ void take() const { ptx::named_barrier(1 + own, 2 * wgmma::kThreads); }

  __device__ void pass() const {
    ptx::arrive_at_barrier(1 + (own + 1) % Consumers, 2 * wgmma::kThreads);
  }

  // Takes the turn that was passed last, so that no named barrier is left with pending arrivals.
  __device__ void finish() const {
    if (own == 0) take();
  }

  // A barrier for the consumer's own warps.
  __device__ void synchronise() const { ptx::named_barrier(1 + Consumers + own, wgmma::kThreads); }
};

}  // namespace ebbtide::attention
