// From run-time arguments to the compiled kernel that serves them.
#pragma once

#include "common/launch.cuh"
#include "delta/kernels.h"
#include "delta/specialisation.h"
#include "delta/tile.cuh"

namespace ebbtide::delta {

inline Problem problem_of(const Params& p) {
  const int state_bytes = p.state.dtype == DType::kFloat32 ? 4 : 2;
  return {p.routing.sequences,
          p.key_heads,
          p.group,
          p.key_dim,
          p.value_dim,
          state_bytes,
          p.routing.tokens > p.routing.sequences,
          p.routing.max_length};
}

// Returns run.operator()<Tile, Pinned>(), for a Tile of shape tile_shape(..., build).
template <bool WithOlmo = false, typename Run>
cudaError_t with_kernel(const Params& p, Build build, Run run) {
  const auto by_gate = [&]<typename State, int KeyDim, Build Chosen>() {
    constexpr TileShape kShape = tile_shape(KeyDim, sizeof(State), Chosen);
    constexpr bool kPinned = Chosen != Build::kGeneral;
    return p.gates.per_channel
               ? run.template operator()<Tile<State, KeyDim, true, kShape>, kPinned>()
               : run.template operator()<Tile<State, KeyDim, false, kShape>, kPinned>();
  };
  const auto by_build = [&]<typename State>() {
    if (build == Build::kLatency) {
      return by_gate.template operator()<State, kPinnedHeadDim, Build::kLatency>();
    }
    if (build == Build::kThroughput) {
      return by_gate.template operator()<State, kPinnedHeadDim, Build::kThroughput>();
    }
    if constexpr (WithOlmo) {
      if (p.key_dim == kOlmoKeyDim)
        return by_gate.template operator()<State, kOlmoKeyDim, Build::kGeneral>();
    }
    switch (p.key_dim) {
      case 16:
        return by_gate.template operator()<State, 16, Build::kGeneral>();
      case 32:
        return by_gate.template operator()<State, 32, Build::kGeneral>();
      case 64:
        return by_gate.template operator()<State, 64, Build::kGeneral>();
      case 128:
        return by_gate.template operator()<State, 128, Build::kGeneral>();
      default:
        return cudaErrorInvalidValue;
    }
  };
  return with_float_type(p.state.dtype, by_build);
}

}  // namespace ebbtide::delta
