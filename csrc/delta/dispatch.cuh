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

template <typename State, int KeyDim, bool PerChannel, Variant Chosen>
using TileFor = Tile<State, KeyDim, PerChannel, tile_shape(KeyDim, sizeof(State), Chosen)>;

// Returns run.operator()<Tile, Specialised>(), for a Tile of shape tile_shape(..., variant).
template <bool WithWideKeys = false, typename Run>
cudaError_t with_kernel(const Params& p, Variant variant, Run run) {
  const auto by_gate = [&]<typename State, int KeyDim, Variant Chosen>() {
    constexpr bool kSpecialised = Chosen != Variant::kGeneral;
    return p.gates.per_channel
               ? run.template operator()<TileFor<State, KeyDim, true, Chosen>, kSpecialised>()
               : run.template operator()<TileFor<State, KeyDim, false, Chosen>, kSpecialised>();
  };
  const auto by_variant = [&]<typename State>() {
    if (variant == Variant::kLatency) {
      return by_gate.template operator()<State, kSpecialisedHeadDim, Variant::kLatency>();
    }
    if (variant == Variant::kThroughput) {
      return by_gate.template operator()<State, kSpecialisedHeadDim, Variant::kThroughput>();
    }
    if constexpr (WithWideKeys) {
      if (p.key_dim == 96) return by_gate.template operator()<State, 96, Variant::kGeneral>();
      if (p.key_dim == 256) return by_gate.template operator()<State, 256, Variant::kGeneral>();
    }
    switch (p.key_dim) {
      case 16:
        return by_gate.template operator()<State, 16, Variant::kGeneral>();
      case 32:
        return by_gate.template operator()<State, 32, Variant::kGeneral>();
      case 64:
        return by_gate.template operator()<State, 64, Variant::kGeneral>();
      case 128:
        return by_gate.template operator()<State, 128, Variant::kGeneral>();
      default:
        return cudaErrorInvalidValue;
    }
  };
  return with_float_type(p.state.dtype, by_variant);
}

}  // namespace ebbtide::delta
