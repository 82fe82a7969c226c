// The rings of shared memory through which a kernel's producers hand out work, keys and values.
#pragma once

#include "attention/params.h"
#include "attention/tile.cuh"
#include "common/ptx.cuh"

namespace ebbtide::attention {

// The full and empty mbarriers of a ring of buffers. Producers and consumers each count the buffers
// that they have used, and pass that count as `n`.
template <int Stages>
struct Pipeline {
  ptx::Mbarrier full[Stages], empty[Stages];

  // All of one warp calls this.
  __device__ void init(int writers, int readers) {
    const int stage = threadIdx.x % kWarpSize;
    if (stage < Stages) full[stage].init(writers), empty[stage].init(readers);
  }

  __device__ ptx::Mbarrier& full_barrier(uint32_t n) { return full[n % Stages]; }
  __device__ void wait_until_full(uint32_t n) { full_barrier(n).wait(n / Stages); }
  __device__ void free(uint32_t n) { empty[n % Stages].arrive(); }
  __device__ void free_if(bool wanted, uint32_t n) { empty[n % Stages].arrive_if(wanted); }
  // The phase before an mbarrier's first counts as complete, so a new buffer is free at once.
  __device__ void wait_until_free(uint32_t n) { empty[n % Stages].wait(n / Stages - 1); }
};

template <int Stages>
struct WorkRing {
  Work works[Stages];  // one with no tiles ends the kernel
  Pipeline<Stages> ring;

  // All of one warp calls this. The copy that it returns lasts until the next call.
  __device__ const Work& publish(uint32_t n, const Work& work) {
    ring.wait_until_free(n);
    __syncwarp();
    if (threadIdx.x % kWarpSize == 0) works[n % Stages] = work, ring.full_barrier(n).arrive();
    __syncwarp();
    return works[n % Stages];
  }

  __device__ const Work& await(uint32_t n) {
    ring.wait_until_full(n);
    return works[n % Stages];
  }

  // Calls `run(work, n)` for each of the CTA's work items.
  template <typename Run>
  __device__ void for_each(Run run) {
    for (uint32_t n = 0;; ++n) {
      const Work& work = await(n);
      if (work.tiles == 0) return;
      run(work, n);
      ring.free(n);
    }
  }
};

}  // namespace ebbtide::attention
