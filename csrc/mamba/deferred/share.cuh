// A CTA's share of a group's heads in the deferred Mamba-2 step.
//
// A "CTA row" is an index that runs through the state rows of all the CTA's heads.
#pragma once

#include "common/conv.cuh"
#include "mamba/geometry.h"
#include "state_log/entries.cuh"

namespace ebbtide::mamba {

struct GroupShare {
  const Step& p;
  const Conv& conv;
  const log::Log& log;
  const Sequence sequence;
  const int row;  // of the log
  const int warp;
  const int first_member, heads;

  __device__ static int group() { return blockIdx.y; }
  __device__ int head_of(int own) const {
    return group() * p.sizes.group_heads + first_member + own;
  }
  __device__ int rows() const { return heads * p.sizes.dim; }
  __device__ ConvStep conv_step() const { return {p.x.dtype, p.verifying}; }

  __device__ log::HeadLog log_of(int own) const {
    const auto& [groups, group_heads, dim, dstate] = p.sizes;
    return {log, {groups, group_heads, dstate, dim}, row, group(), first_member + own};
  }

  // A CTA row as one of the CTA's heads, and a row within that head.
  struct Position {
    int own, within;
  };
  __device__ Position position_of(unsigned cta_row) const {
    const int own = p.dim.divide(cta_row);
    return {own, static_cast<int>(cta_row) - own * p.sizes.dim};
  }

  // Elects the last of the group's CTAs to arrive, which will overwrite what the group shares. The
  // elected one's first thread gets `others`, the number of its peers.
  //
  // Every read of what they share must have returned, so the atomic needs no fence. The last
  // arrival wraps the count back to zero. If nothing that was read gets overwritten, any CTA will
  // do, and none counts.
  __device__ unsigned count_earlier_arrivals(unsigned others, int logged) const {
    if (others == 0 || threadIdx.x != 0) return 0;
    return log.conv_scratch && logged == 0
               ? blockIdx.x
               : atomicInc(p.arrivals + blockIdx.z * gridDim.y + blockIdx.y, others);
  }

  // Fills the outputs of a sequence that is skipped.
  __device__ void fill_outputs(float value) const {
#pragma unroll 1
    for (int cta_row = threadIdx.x; cta_row < rows(); cta_row += blockDim.x) {
      const auto [own, within] = position_of(cta_row);
#pragma unroll 1
      for (int t = 0; t < sequence.length; ++t) {
        store_float(p.out.at(sequence.first_token + t, head_of(own), within), p.x.dtype, value);
      }
    }
  }
};

}  // namespace ebbtide::mamba
