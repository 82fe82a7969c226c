// The layout that Mamba-2 kernels are specialised for, which is that of released models: bf16,
// dense channels, scalars that are the same for a whole head, and int32 indices. A specialised
// kernel also fixes dstate.
#pragma once

#include "common/specialisation.h"
#include "mamba/geometry.h"

namespace ebbtide::mamba {

// Returns run.operator()<DState>() for a dstate that has specialised kernels, or else other().
template <typename Run, typename Other>
auto with_specialised_dstate(int dstate, Run run, Other other) {
  switch (dstate) {
    case 64:
      return run.template operator()<64>();
    case 96:
      return run.template operator()<96>();
    case 128:
      return run.template operator()<128>();
    case 256:
      return run.template operator()<256>();
    default:
      return other();
  }
}

// Calls visit(field, constant) for each field of an Update that a specialised kernel fixes.
template <typename Visit, typename P>
EBBTIDE_HOST_DEVICE void visit_specialised_fields(Visit visit, P& p) {
  visit(p.x.dtype, DType::kBFloat16);
  visit(p.b.dtype, DType::kBFloat16);
  visit(p.c.dtype, DType::kBFloat16);
  visit(p.out.dtype, DType::kBFloat16);
  visit(p.dt.dtype, DType::kBFloat16);
  visit(p.a.dtype, DType::kFloat32);
  visit(p.x.stride[3], 2);
  visit(p.b.stride[3], 2);
  visit(p.c.stride[3], 2);
  visit(p.out.stride[3], 2);
  visit(p.dt.stride[3], 0);
  visit(p.a.stride[1], 0);
  visit(p.a.stride[2], 0);
  visit(p.d.stride[1], 0);
  visit(p.dt_bias.stride[1], 0);
  visit(p.z.data, nullptr);
  visit(p.pool.scales.data, nullptr);
  visit(p.snapshots.scales.data, nullptr);
  visit(p.routing.parents.data, nullptr);
  visit(p.routing.cu_seqlens.dtype, DType::kInt32);
  visit(p.routing.sources.dtype, DType::kInt32);
  visit(p.routing.num_accepted.dtype, DType::kInt32);
  visit(p.routing.destinations.dtype, DType::kInt32);
  visit(p.routing.snapshot_rows.dtype, DType::kInt32);
}

// The same for a Step and its conv.
template <typename Visit, typename P, typename C>
EBBTIDE_HOST_DEVICE void visit_specialised_fields(Visit visit, P& p, C& conv) {
  visit(p.x.dtype, DType::kBFloat16);
  visit(p.x.stride[2], 2);
  visit(p.b.stride[2], 2);
  visit(p.c.stride[2], 2);
  visit(p.out.stride[2], 2);
  visit(conv.width, kMaxConvWidth);
  visit(conv.weight.dtype, DType::kBFloat16);
  visit(conv.weight.stride[0], kMaxConvWidth * 2);
  visit(conv.weight.stride[1], 2);
  visit(conv.state.dtype, DType::kBFloat16);
}

// The further fields that a kernel for one token a sequence fixes.
template <typename Visit, typename P>
EBBTIDE_HOST_DEVICE void visit_single_token_fields(Visit visit, P& p) {
  visit(p.routing.tokens, 1);
  visit(p.routing.max_length, 1);
  visit(p.routing.cu_seqlens.data, nullptr);
  visit(p.routing.num_accepted.data, nullptr);
}

EBBTIDE_HOST_DEVICE inline void specialise_single_token(Update& p) {
  visit_single_token_fields([](auto& field, auto constant) { field = constant; }, p);
}

EBBTIDE_HOST_DEVICE inline bool is_single_token(const Update& p) {
  bool same = true;
  visit_single_token_fields([&](const auto& field, auto constant) { same &= field == constant; },
                            p);
  return same;
}

}  // namespace ebbtide::mamba
