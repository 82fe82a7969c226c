// Checks the sizes of a Mamba-2 layer.
#pragma once

#include "api/step_arguments.h"
#include "mamba/kernels.h"

namespace ebbtide::mamba {

inline Sizes sizes_of(const Argument& state, int64_t groups) {
  constexpr int64_t kAny = Shape::kAny, kMaxDim = 1 << 16;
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
inline void require_own_memory(const Tensor& out, const Tensor& b, const Tensor& c) {
  const void* address = out.data_ptr();
  require(out.numel() == 0 || (address != b.data_ptr() && address != c.data_ptr()),
          "out can't be B or C");
}

}  // namespace ebbtide::mamba
