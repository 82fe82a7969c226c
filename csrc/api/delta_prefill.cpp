// Registers the delta rule's prefill.
#include "api/delta_prefill.h"

namespace ebbtide::delta {
namespace {

template <bool Launch>
void prefill_delta_rule(Tensor out, Tensor state, Tensor q, Tensor k, Tensor v, Tensor g,
                        Tensor beta, OptionalTensor slots, OptionalTensor cu_seqlens,
                        OptionalTensor a_log, OptionalTensor dt_bias,
                        std::optional<double> lower_bound, double beta_scale, double scale,
                        bool l2_norm, int64_t null_slot, OptionalTensor has_initial_state,
                        OptionalTensor checkpoint_offsets, OptionalTensor checkpoint_slots,
                        std::string algorithm, OptionalTensor z, OptionalTensor norm_weight,
                        double norm_eps, bool sigmoid_gate, OptionalTensor out_scale,
                        OptionalTensor conv_state, OptionalTensor conv_weight,
                        OptionalTensor conv_bias) {
  const OptionalTensor no_drafts;
  const CommonArguments in{operands_of(out, state, q, k, v, g, beta),
                           state,
                           slots,
                           cu_seqlens,
                           no_drafts,
                           a_log,
                           dt_bias,
                           lower_bound,
                           beta_scale,
                           scale,
                           l2_norm,
                           null_slot};
  require(z.has_value() == norm_weight.has_value(), "z and norm_weight need each other");
  require(z || !out_scale, "out_scale needs z and norm_weight");
  require(conv_state.has_value() == conv_weight.has_value(),
          "conv_state and conv_weight need each other");
  require(conv_state || !conv_bias, "conv_bias needs conv_state and conv_weight");
  std::optional<ConvArguments> conv;
  std::optional<NormArguments> norm;
  if (conv_state)
    conv.emplace(
        ConvArguments{in("conv_state", *conv_state), in("conv_weight", *conv_weight), conv_bias});
  if (z) norm.emplace(NormArguments{in("z", *z), *norm_weight, norm_eps, sigmoid_gate, out_scale});
  const PrefillCall prefill(
      in, {has_initial_state, checkpoint_offsets, checkpoint_slots, algorithm}, conv, norm);
  if (Launch && prefill.has_work()) run_on_device_of(state, prefill);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(ebbtide, m) {
  define_with_check(
      m,
      "prefill_delta_rule(Tensor(a!) out, Tensor(b!) state, Tensor q, Tensor k, Tensor v, "
      "Tensor g, Tensor beta, Tensor? slots, Tensor? cu_seqlens, Tensor? A_log, Tensor? dt_bias, "
      "float? lower_bound, float beta_scale, float scale, bool l2_norm, int null_slot, "
      "Tensor? has_initial_state, Tensor? checkpoint_offsets, Tensor? checkpoint_slots, "
      "str algorithm, Tensor? z=None, Tensor? norm_weight=None, float norm_eps=1e-06, "
      "bool sigmoid_gate=False, Tensor? out_scale=None, Tensor(c!)? conv_state=None, "
      "Tensor? conv_weight=None, Tensor? conv_bias=None)");
}

STABLE_TORCH_LIBRARY_IMPL(ebbtide, CUDA, m) {
  m.impl("prefill_delta_rule", TORCH_BOX(&prefill_delta_rule<true>));
}

STABLE_TORCH_LIBRARY_IMPL(ebbtide, CPU, m) {
  m.impl("_check_prefill_delta_rule", TORCH_BOX(&prefill_delta_rule<false>));
}

}  // namespace ebbtide::delta
