// A Mamba-2 layer's deferred step, checked and ready to launch.
#pragma once

#include "api/mamba_arguments.h"
#include "api/state_log_arguments.h"

namespace ebbtide::mamba {

struct StepArguments {
  const OptionalTensor& rand_seed;
  int64_t philox_rounds;
  const Tensor& arrivals;
  log::Tensors entries;
  const Tensor& cursors;
  OptionalArgument log_rows;
  int64_t layer;
  const OptionalTensor& conv_scratch;
};

class StepCall {
 public:
  StepCall(const Layer& layer, const RoutingTensors& in, const ConvArguments& conv,
           const StepArguments& own) {
    layer.x.floating();
    p_.sizes = sizes_of(layer, in);
    const int64_t heads = in.state.size(1), groups = p_.sizes.groups;
    const log::Heads log_heads{p_.sizes.groups, p_.sizes.group_heads, p_.sizes.dstate,
                               p_.sizes.dim};
    log::require_head_sizes("state", log_heads, log::kBlockColumns);
    check_layer(p_, layer, in);
    p_.dim = Divisor::of(p_.sizes.dim);
    p_.state = in("state", in.state).view<2>();
    p_.rounding = rounding_of(own.rand_seed, own.philox_rounds, in.state);
    if (layer.d) p_.d = in("D", *layer.d).floating().shaped({heads}).view<1>();

    conv_ = conv_of(in, p_.routing, conv_channels(p_.sizes), conv);
    int64_t sequences = p_.routing.sequences;
    const log::Rows rows = log::rows_of(own.cursors, own.log_rows, sequences, in.state);
    log_ = own.entries.layer(own.layer, rows, log_heads, false, in.state);
    limit_length(p_.routing, log_.capacity, "log");
    p_.verifying = log::route_verify(in, p_.routing, conv_, conv.state, own.conv_scratch, log_);
    const Argument counts = in("arrivals", own.arrivals);
    p_.arrivals = counts.int32().shaped({kAny}).dense().data<unsigned>();
    require(counts.size(0) >= sequences * groups, "arrivals needs ", sequences * groups,
            " elements, one for each sequence and group, got ", counts.size(0));
  }

  bool has_work() const { return p_.routing.sequences > 0 && p_.routing.tokens > 0; }

  cudaError_t operator()(const Device& device, cudaStream_t stream) const {
    if (const auto status = run_in_rows(p_, conv_, log_, device, stream)) return *status;
    require(!log_.exponents, "on a GPU, a split log needs Hopper and a dstate of 128, got ",
            p_.sizes.dstate);
    return run_deferred(p_, conv_, log_, device, stream);
  }

 private:
  Step p_{};
  Conv conv_;
  log::Log log_;
};

}  // namespace ebbtide::mamba
