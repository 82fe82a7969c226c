// Picks the variant of a selective_state_update kernel by its arguments.
#pragma once

#include "common/launch.cuh"
#include "mamba/specialisation.h"
#include "mamba/update/rows.cuh"

namespace ebbtide::mamba {

// Returns run.operator()<Rows, Specialised>().
template <Algorithm Chosen, typename Run>
cudaError_t with_variant(const Update& p, Run run) {
  const auto with_width = [&]<int Bytes>() {
    using Narrow = Rows<Bytes, tile_shape(Chosen, kUsualStateSize)>;
    using Wide = Rows<Bytes, tile_shape(Chosen, kMaxStateSize)>;
    if (can_specialise(p) && p.sizes.dstate == kUsualStateSize)
      return run.template operator()<Narrow, true>();
    return width_for(p.sizes.dstate) == kUsualStateSize ? run.template operator()<Narrow, false>()
                                                        : run.template operator()<Wide, false>();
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
