// A layer's decode or verify step, checked and ready to launch.
#pragma once

#include "api/delta_arguments.h"
#include "api/state_log_arguments.h"
#include "delta/kernels.h"

namespace ebbtide::delta {

struct LogArguments {
  log::Tensors entries;
  const Tensor& cursors;
  OptionalArgument rows;
  int64_t layer;
  const OptionalTensor& conv_scratch;
};

class StepCall {
 public:
  // With a log, the step is the deferred one.
  StepCall(const CommonArguments& in, const ConvArguments& conv, const NormArguments& norm,
           const std::optional<LogArguments>& log) {
    HeadLayout heads;
    std::tie(p_, heads) = params_of(in, log.has_value());
    if (!log) limit_length(p_.routing, kStagedTokens, "the fused step");
    if (p_.store == Store::kSlotPerToken)
      limit_length(p_.routing, p_.routing.slot_columns, "slots");
    conv_ = conv_of(in, p_, conv);
    norm_ = norm_of(in, p_, heads, norm);
    if (log) defer(in, conv, *log);
  }

  bool has_work() const { return delta::has_work(p_); }

  cudaError_t operator()(const Device& device, cudaStream_t stream) const {
    if (!log_) return run_step(p_, conv_, norm_, device, stream);
    if (const auto status = run_in_heads(p_, conv_, norm_, *log_, device, stream)) return *status;
    require(!log_->exponents,
            "on a GPU, a split log needs Hopper, heads of 128 by 128, and at most ",
            device.max_cluster, " value heads to a key head, got ", p_.key_dim, " by ",
            p_.value_dim, " and ", p_.group);
    return run_deferred(p_, conv_, norm_, *log_, device, stream);
  }

 private:
  void defer(const CommonArguments& in, const ConvArguments& conv, const LogArguments& given) {
    require(!p_.gates.per_channel || p_.key_dim <= log::kBlockChannels,
            "with a g for each channel, a log takes keys of up to ", log::kBlockChannels, ", got ",
            p_.key_dim);
    int64_t sequences = p_.routing.sequences;
    log_ = given.entries.layer(
        given.layer, log::rows_of(given.cursors, given.rows, sequences, in.state),
        {p_.key_heads, p_.group, p_.key_dim, p_.value_dim}, p_.gates.per_channel, in.state);
    limit_length(p_.routing, log_->capacity, "log");
    if (log::route_verify(in.routing(), p_.routing, conv_, conv.state, given.conv_scratch, *log_)) {
      p_.store = Store::kSlotPerToken;
    }
  }

  Params p_;
  Conv conv_;
  Norm norm_;
  std::optional<log::Log> log_;
};

}  // namespace ebbtide::delta
