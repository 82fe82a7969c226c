// Registers the deferred Mamba-2 step.
#include "api/mamba_step.h"

namespace ebbtide::mamba {
namespace {

template <bool Launch>
void deferred_mamba_step(Tensor out, Tensor state, Tensor x, Tensor dt, Tensor a, Tensor b,
                         Tensor c, OptionalTensor d, OptionalTensor dt_bias, bool softplus,
                         OptionalTensor slots, OptionalTensor cu_seqlens,
                         OptionalTensor num_accepted, int64_t null_slot, Tensor conv_state,
                         Tensor conv_weight, OptionalTensor conv_bias, OptionalTensor rand_seed,
                         int64_t philox_rounds, Tensor arrivals, Tensor keys, Tensor updates,
                         Tensor scales, Tensor decays, Tensor cursors, OptionalTensor log_rows,
                         int64_t layer, OptionalTensor conv_scratch) {
  const RoutingTensors in{state, slots, cu_seqlens, num_accepted, null_slot};
  const Layer own{in("out", out), in("x", x), in("dt", dt), in("B", b), in("C", c), a, d,
                  dt_bias,        softplus};
  const StepCall step(own, in,
                      {in("conv_state", conv_state), in("conv_weight", conv_weight), conv_bias},
                      {rand_seed,
                       philox_rounds,
                       arrivals,
                       {keys, updates, scales, decays},
                       cursors,
                       optional_argument("log_rows", log_rows, state),
                       layer,
                       conv_scratch});
  if (Launch && step.has_work()) run_on_device_of(state, step);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(ebbtide, m) {
  define_with_check(
      m,
      "deferred_mamba_step(Tensor(a!) out, Tensor(b!) state, Tensor x, Tensor dt, Tensor A, "
      "Tensor B, Tensor C, Tensor? D, Tensor? dt_bias, bool dt_softplus, Tensor? slots, "
      "Tensor? cu_seqlens, Tensor? num_accepted, int null_slot, Tensor(c!) conv_state, "
      "Tensor conv_weight, Tensor? conv_bias, Tensor? rand_seed, int philox_rounds, "
      "Tensor(i!) arrivals, Tensor(d!) keys, Tensor(e!) updates, Tensor(f!) scales, "
      "Tensor(g!) decays, Tensor(h!) cursors, Tensor? log_rows, int layer, "
      "Tensor(j!)? conv_scratch=None)");
}

STABLE_TORCH_LIBRARY_IMPL(ebbtide, CUDA, m) {
  m.impl("deferred_mamba_step", TORCH_BOX(&deferred_mamba_step<true>));
}

STABLE_TORCH_LIBRARY_IMPL(ebbtide, CPU, m) {
  m.impl("_check_deferred_mamba_step", TORCH_BOX(&deferred_mamba_step<false>));
}

}  // namespace ebbtide::mamba
