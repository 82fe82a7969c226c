// The chunked kernel's entry point, and the arguments that it takes.
#pragma once

#include <cuda_runtime_api.h>

#include "delta/chunk/pieces.h"
#include "delta/params.h"

namespace ebbtide::delta::chunk {

// Of q or k, as if a key head had one member.
inline View<4> with_member_axis(const View<3>& view) {
  return {view.data, {view.stride[0], view.stride[1], 0, view.stride[2]}, view.dtype};
}

// Whether TMA can move a tensor's rows, each of which is a head's channels at a token.
inline bool has_mappable_rows(const Params& p, const View<4>& view, int members) {
  const auto fits = [](int size, int64_t stride) {
    return size == 1 || (stride > 0 && stride % 16 == 0 && stride < int64_t{1} << 40);
  };
  const int bytes = view.dtype == DType::kFloat32 ? 4 : view.dtype == DType::kFloat8 ? 1 : 2;
  return view.stride[3] == bytes && reinterpret_cast<uintptr_t>(view.data) % 16 == 0 &&
         fits(p.routing.tokens, view.stride[0]) && fits(p.key_heads, view.stride[1]) &&
         fits(members, view.stride[2]);
}

inline bool has_mappable_inputs(const Params& p) {
  return has_mappable_rows(p, with_member_axis(p.q), 1) &&
         has_mappable_rows(p, with_member_axis(p.k), 1) && has_mappable_rows(p, p.v, p.group);
}

// The conv before the recurrence and the norm after it. Either is left out by leaving it empty.
struct Fused {
  Conv conv;
  Norm norm;
};

// What the kernel needs and these arguments lack, or null. As launches of their own, the conv and
// the norm take any strides.
inline const char* unmet_need(const Params& p, const Fused& wanted) {
  const bool per_channel = p.gates.per_channel;
  if (p.key_dim != kHeadDim || p.value_dim != kHeadDim) return "heads of size 128";
  if (p.q.dtype != DType::kBFloat16) return "bfloat16 q, k and v";
  if (per_channel && p.gates.g.dtype == DType::kFloat16) return "a bfloat16 or float32 g";
  const bool mappable = (wanted.conv.weight || has_mappable_inputs(p)) &&
                        (wanted.norm.z || has_mappable_rows(p, p.out, p.group)) &&
                        (!per_channel || has_mappable_rows(p, p.gates.g, p.group));
  return mappable ? nullptr
                  : "contiguous channels, and the other strides positive multiples of 16 bytes";
}

// Of those that are wanted, the ones that the kernel can do, and faster than a launch of their own.
inline Fused worth_fusing(const Params& p, const Pieces& pieces, const Fused& wanted,
                          const Device& device) {
  const long heads = long{p.routing.sequences} * pieces.heads * pieces.count;
  const int tokens = p.routing.tokens / p.routing.sequences / pieces.count;
  // A CTA owns its channels' history, and reads v again behind the outputs that it has stored.
  const bool can_convolve = has_mappable_inputs(p) && p.group == 1 && p.out.data != p.v.data;
  const bool can_normalise =
      has_mappable_rows(p, p.out, p.group) && has_mappable_rows(p, wanted.norm.z, p.group);
  return {can_convolve && fuses_conv(heads, p.gates.per_channel, device) ? wanted.conv : Conv{},
          can_normalise && fuses_norm(heads, tokens, p.gates.per_channel, device) ? wanted.norm
                                                                                  : Norm{}};
}

// For arguments with no unmet need, on a device with warpgroup_mma.
cudaError_t run(const Params& p, const Prefill& prefill, const Pieces& pieces, const Fused& fused,
                const Device& device, cudaStream_t stream);

}  // namespace ebbtide::delta::chunk
