// A Mamba-2 layer's prefill, checked and ready to launch.
#pragma once

#include <torch/csrc/stable/ops.h>

#include <cmath>

#include "api/mamba_arguments.h"
#include "mamba/prefill/geometry.h"

namespace ebbtide::mamba {

struct PromptArguments {
  const OptionalTensor &has_initial_state, &checkpoint_offsets, &checkpoint_slots;
  double least_dt = -INFINITY, most_dt = INFINITY;
};

class PrefillCall {
 public:
  PrefillCall(const Layer& layer, const RoutingTensors& in,
              const std::optional<ConvArguments>& conv, const PromptArguments& own)
      : state_(in.state) {
    if (layer.x.type() != ScalarType::Half)
      layer.x.typed(ScalarType::BFloat16, "bfloat16 or float16");
    p_.sizes = sizes_of(layer, in);
    const int64_t heads = state_.size(1), dim = p_.sizes.dim;
    require(dim % prefill::kBlockRows == 0, "state's dim must be a multiple of ",
            prefill::kBlockRows, ", got ", dim);
    require(heads * dim <= kMaxPrefillRows, "state can have at most ", kMaxPrefillRows,
            " rows in all its heads, got ", heads * dim);
    check_layer(p_, layer, in);
    p_.state = in("state", state_).view<3>();
    // A copy needs an aligned address even for the zeros past a lone token.
    p_.has_aligned_x = layer.x.has_aligned_rows() && p_.x.stride[0] % 16 == 0;
    if (p_.routing.tokens > 0) layer.out.aligned_rows();
    if (layer.d) {
      const Shape shape = layer.d->dim() == 2 ? Shape{heads, dim} : Shape{heads};
      p_.d = in("D", *layer.d).floating().shaped(shape).view<2>();
    }
    require(own.least_dt <= own.most_dt, "dt_limit must be in ascending order, got (", own.least_dt,
            ", ", own.most_dt, ")");
    p_.least_dt = own.least_dt, p_.most_dt = own.most_dt;
    p_.prompts = prompts_of(in, p_.routing.sequences, own.has_initial_state, own.checkpoint_offsets,
                            own.checkpoint_slots);
    if (!conv) return;
    conv_ = conv_of(in, p_.routing, conv_channels(p_.sizes), *conv);
    // A CTA's conv reads the last inputs of the segment before its own.
    require(p_.routing.tokens == 0 || p_.out.data != p_.x.data, "with a conv, out can't be x");
  }

  bool has_work() const { return p_.routing.sequences > 0 && p_.routing.tokens > 0; }

  cudaError_t operator()(const Device& device, cudaStream_t stream) const {
    OptionalTensor workspace;  // from torch's allocator, so that a CUDA graph keeps it
    const Allocate allocate = [&](int64_t bytes) {
      workspace = torch::stable::new_empty(state_, {bytes}, ScalarType::Byte);
      return workspace->data_ptr();
    };
    return run_prefill(p_, conv_, allocate, device, stream);
  }

 private:
  const Tensor& state_;
  Prefill p_{};
  Conv conv_{};
};

}  // namespace ebbtide::mamba
