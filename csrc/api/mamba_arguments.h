// Checks the arguments that a Mamba-2 layer's ops share.
#pragma once

#include "api/step_arguments.h"
#include "mamba/kernels.h"

namespace ebbtide::mamba {

constexpr int64_t kAny = Shape::kAny;

inline Sizes sizes_of(const Argument& state, int64_t groups) {
  constexpr int64_t kMaxDim = 1 << 16;
  state.shaped({kAny, kAny, kAny, kAny});
  const int64_t heads = state.size(1), dim = state.size(2), dstate = state.size(3);
  require(groups > 0 && heads > 0 && heads % groups == 0, "state's ", heads,
          " heads must be a positive multiple of B's ", groups, " groups");
  require(heads <= kMaxHeads, "state can have at most ", kMaxHeads, " heads, got ", heads);
  require(dim > 0 && dim <= kMaxDim, "state's dim must be 1 to ", kMaxDim, ", got ", dim);
  require(dstate > 0 && dstate % kStateSizeStep == 0 && dstate <= kMaxStateSize,
          "state's dstate must be a multiple of ", kStateSizeStep, " up to ", kMaxStateSize,
          ", got ", dstate);
  state.writable().aligned_matrices();
  return {static_cast<int>(groups), static_cast<int>(heads / groups), static_cast<int>(dim),
          static_cast<int>(dstate)};
}

// Several CTAs read a group's B and C in no fixed order, so the output can't replace them.
inline void require_own_memory(const void* out, const void* b, const void* c) {
  require(out != b && out != c, "out can't be B or C");
}

// The tokens and weights of a deferred step or a prefill.
struct Layer {
  Argument out, x, dt, b, c;
  const Tensor& a;
  const OptionalTensor &d, &dt_bias;
  bool softplus;
};

inline Sizes sizes_of(const Layer& layer, const RoutingTensors& in) {
  const int64_t tokens = layer.x.shaped({kAny, kAny, kAny}).size(0);
  return sizes_of(in("state", in.state).floating(), layer.b.shaped({tokens, kAny, kAny}).size(1));
}

// Fills in what a Step and a Prefill have alike, given their sizes.
template <typename Params>
void check_layer(Params& p, const Layer& layer, const RoutingTensors& in) {
  const int64_t tokens = layer.x.size(0), heads = in.state.size(1), groups = p.sizes.groups;
  const Shape rows{tokens, heads, p.sizes.dim}, channels{tokens, groups, p.sizes.dstate};
  const ScalarType type = layer.x.type();
  p.x = layer.x.shaped(rows).view<3>();
  p.b = layer.b.typed(type, "of x's dtype").shaped(channels).view<3>();
  p.c = layer.c.typed(type, "of x's dtype").shaped(channels).view<3>();
  p.out = layer.out.typed(type, "of x's dtype").shaped(rows).writable().view<3>();
  if (tokens > 0) require_own_memory(p.out.data, p.b.data, p.c.data);
  p.dt = layer.dt.floating().shaped({tokens, heads}).view<2>();
  p.a = in("A", layer.a).floating().shaped({heads}).view<1>();
  if (layer.dt_bias) p.dt_bias = in("dt_bias", *layer.dt_bias).floating().shaped({heads}).view<1>();
  p.softplus = layer.softplus;
  p.routing = routing_of(in, "x", tokens, true);
}

}  // namespace ebbtide::mamba
