// The layout that delta-rule kernels are specialised for, which is that of released models: bf16,
// dense channels, a conv of width 4, and heads of 128 unless a kernel names other sizes.
#pragma once

#include "common/specialisation.h"
#include "delta/geometry.h"
#include "delta/params.h"

namespace ebbtide::delta {

constexpr int kSpecialisedHeadDim = HeadSizes{}.key_dim;

// Calls visit(field, constant) for each field that a specialised kernel fixes.
template <typename Visit, typename P>
EBBTIDE_HOST_DEVICE void visit_specialised_fields(Visit visit, P& p, HeadSizes sizes = {}) {
  visit(p.key_dim, sizes.key_dim);
  visit(p.value_dim, sizes.value_dim);
  visit(p.q.dtype, DType::kBFloat16);
  visit(p.q.stride[2], 2);
  visit(p.k.stride[2], 2);
  visit(p.v.stride[3], 2);
  visit(p.gates.g.dtype, DType::kBFloat16);
  visit(p.gates.beta.dtype, DType::kBFloat16);
  visit(p.l2_norm, true);
}

template <typename Visit, typename P, typename C, typename N>
EBBTIDE_HOST_DEVICE void visit_specialised_fields(Visit visit, P& p, C& conv, N& norm,
                                                  HeadSizes sizes) {
  visit_specialised_fields(visit, p, sizes);
  const bool per_channel = p.gates.per_channel;
  const int weight_bytes = per_channel ? 4 : 2;  // KDA models keep their conv weights in fp32
  visit(conv.width, kMaxConvWidth);
  visit(conv.weight.dtype, per_channel ? DType::kFloat32 : DType::kBFloat16);
  visit(conv.weight.stride[0], kMaxConvWidth * weight_bytes);
  visit(conv.weight.stride[1], weight_bytes);
  visit(conv.bias.data, nullptr);
  visit(conv.state.dtype, DType::kBFloat16);
  visit(norm.z.stride[3], 2);
  visit(norm.weight.dtype, DType::kBFloat16);
  visit(norm.weight.stride[0], 2);
}

}  // namespace ebbtide::delta
