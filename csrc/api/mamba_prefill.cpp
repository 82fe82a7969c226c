// Registers Mamba-2's prefill.
#include "api/mamba_prefill.h"

namespace ebbtide::mamba {
namespace {

template <bool Launch>
void prefill_mamba(Tensor out, Tensor state, Tensor x, Tensor dt, Tensor a, Tensor b, Tensor c,
                   OptionalTensor d, OptionalTensor dt_bias, bool softplus, double least_dt,
                   double most_dt, OptionalTensor slots, OptionalTensor cu_seqlens,
                   int64_t null_slot, OptionalTensor has_initial_state,
                   OptionalTensor checkpoint_offsets, OptionalTensor checkpoint_slots,
                   OptionalTensor conv_state, OptionalTensor conv_weight,
                   OptionalTensor conv_bias) {
  const OptionalTensor no_drafts;
  const RoutingTensors in{state, slots, cu_seqlens, no_drafts, null_slot};
  const Layer own{in("out", out), in("x", x), in("dt", dt), in("B", b), in("C", c), a, d,
                  dt_bias,        softplus};
  require(conv_state.has_value() == conv_weight.has_value(),
          "conv_state and conv_weight need each other");
  require(conv_state || !conv_bias, "conv_bias needs conv_state and conv_weight");
  std::optional<ConvArguments> conv;
  if (conv_state)
    conv.emplace(in("conv_state", *conv_state), in("conv_weight", *conv_weight), conv_bias);
  const PrefillCall prefill(
      own, in, conv, {has_initial_state, checkpoint_offsets, checkpoint_slots, least_dt, most_dt});
  if (Launch && prefill.has_work()) run_on_device_of(state, prefill);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(ebbtide, m) {
  define_with_check(
      m,
      "prefill_mamba(Tensor(a!) out, Tensor(b!) state, Tensor x, Tensor dt, Tensor A, Tensor B, "
      "Tensor C, Tensor? D, Tensor? dt_bias, bool dt_softplus, float least_dt, float most_dt, "
      "Tensor? slots, Tensor? cu_seqlens, int null_slot, Tensor? has_initial_state, "
      "Tensor? checkpoint_offsets, Tensor? checkpoint_slots, Tensor(c!)? conv_state, "
      "Tensor? conv_weight, Tensor? conv_bias)");
}

STABLE_TORCH_LIBRARY_IMPL(ebbtide, CUDA, m) {
  m.impl("prefill_mamba", TORCH_BOX(&prefill_mamba<true>));
}

STABLE_TORCH_LIBRARY_IMPL(ebbtide, CPU, m) {
  m.impl("_check_prefill_mamba", TORCH_BOX(&prefill_mamba<false>));
}

}  // namespace ebbtide::mamba
