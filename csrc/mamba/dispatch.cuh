// Picks the build of a selective_state_update kernel by the state's size and type.
#pragma once

#include "common/launch.cuh"
#include "mamba/geometry.h"

namespace ebbtide::mamba {

// Returns run.operator()<Bytes, Width>().
template <typename Run>
cudaError_t with_state_layout(const Update& p, Run run) {
  const auto with_width = [&]<int Bytes>() {
    return width_for(p.sizes.dstate) == kUsualStateSize
               ? run.template operator()<Bytes, kUsualStateSize>()
               : run.template operator()<Bytes, kMaxStateSize>();
  };
  return p.pool.states.dtype == DType::kFloat32 ? with_width.template operator()<4>()
                                                : with_width.template operator()<2>();
}

inline Problem problem_of(const Update& p) {
  const UpdateRouting& routing = p.routing;
  return {routing.sequences, p.sizes,
          routing.tokens > (routing.cu_seqlens ? routing.sequences : 1)};
}

inline dim3 grid_of(const Update& p, int parts) {
  return dim3(parts, p.sizes.groups * p.sizes.group_heads, p.routing.sequences);
}

}  // namespace ebbtide::mamba
