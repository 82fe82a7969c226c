// The chunked kernel's entry point, and the arguments that it takes.
#pragma once

#include <cuda_runtime_api.h>

#include "delta/params.h"
#include "delta/prefill/chunk/segments.h"

namespace ebbtide::delta::chunk {

// Views q or k with v's axes, as if each key head had one member.
inline View<4> with_member_axis(const View<3>& view) {
  return {view.data, {view.stride[0], view.stride[1], 0, view.stride[2]}, view.dtype};
}

// Whether TMA can move a tensor's rows. A row is one head's channels at one token.
inline bool has_mappable_rows(const Params& p, const View<4>& view, int members) {
  const auto fits = [](int size, int64_t stride) {
    return size == 1 || (stride > 0 && stride % 16 == 0 && stride < int64_t{1} << 40);
  };
  const int bytes = view.dtype == DType::kFloat32 ? 4 : view.dtype == DType::kFloat8 ? 1 : 2;
  return view.stride[3] == bytes && reinterpret_cast<uintptr_t>(view.data) % 16 == 0 &&
         fits(p.routing.tokens, view.stride[0]) && fits(p.key_heads, view.stride[1]) &&
         fits(members, view.stride[2]);
}

// Returns what the kernel requires and these arguments lack, or null. The conv and the norm may be
// empty. If present, their own kernels accept any strides for the inputs and the output.
inline const char* unmet_requirement(const Params& p, const Conv& conv, const Norm& norm) {
  const bool per_channel = p.gates.per_channel;
  if (p.key_dim != kHeadDim || p.value_dim != kHeadDim) return "heads of size 128";
  if (p.q.dtype != DType::kBFloat16) return "bfloat16 q, k and v";
  if (per_channel && p.gates.g.dtype == DType::kFloat16) return "a bfloat16 or float32 g";
  const bool inputs = has_mappable_rows(p, with_member_axis(p.q), 1) &&
                      has_mappable_rows(p, with_member_axis(p.k), 1) &&
                      has_mappable_rows(p, p.v, p.group);
  const bool mappable = (conv.weight || inputs) &&
                        (norm.z || has_mappable_rows(p, p.out, p.group)) &&
                        (!per_channel || has_mappable_rows(p, p.gates.g, p.group));
  return mappable ? nullptr
                  : "contiguous channels, and the other strides positive multiples of 16 bytes";
}

// Whether the kernel can fuse the norm, and is faster that way than with a separate launch.
inline bool should_fuse_norm(const Params& p, const Segments& segments, const Norm& norm,
                             const Device& device) {
  const long heads = long{p.routing.sequences} * segments.heads * segments.count;
  const int tokens = p.routing.tokens / p.routing.sequences / segments.count;
  return norm.z && has_mappable_rows(p, p.out, p.group) && has_mappable_rows(p, norm.z, p.group) &&
         fuses_norm(heads, tokens, p.gates.per_channel, device);
}

// The arguments must have no unmet_requirement(), and the device must have WGMMA. `norm` is empty,
// or one for which should_fuse_norm() holds.
cudaError_t run(const Params& p, const Prefill& prefill, const Segments& segments, const Norm& norm,
                const Device& device, cudaStream_t stream);

}  // namespace ebbtide::delta::chunk
