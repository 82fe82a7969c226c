// Checks the arguments of the deferred Mamba-2 step and registers it.
#include "api/mamba_arguments.h"
#include "api/state_log_arguments.h"

namespace ebbtide::mamba {
namespace {

constexpr int64_t kAny = Shape::kAny;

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
  Step p{};
  const int64_t tokens = in("x", x).floating().shaped({kAny, kAny, kAny}).size(0);
  const int64_t groups = in("B", b).shaped({tokens, kAny, kAny}).size(1);
  p.sizes = sizes_of(in("state", state).floating(), groups);
  const int64_t heads = state.size(1), dim = p.sizes.dim, dstate = p.sizes.dstate;
  const log::Heads log_heads{p.sizes.groups, p.sizes.group_heads, p.sizes.dstate, p.sizes.dim};
  log::require_head_sizes("state", log_heads, log::kBlockColumns);
  p.dim = Divisor::of(dim);
  p.state = in("state", state).view<2>();
  p.rounding = rounding_of(rand_seed, philox_rounds, state);

  const ScalarType type = x.scalar_type();
  const Shape rows{tokens, heads, dim}, channels{tokens, groups, dstate};
  p.x = in("x", x).shaped(rows).view<3>();
  p.b = in("B", b).typed(type, "of x's dtype").shaped(channels).view<3>();
  p.c = in("C", c).typed(type, "of x's dtype").shaped(channels).view<3>();
  p.out = in("out", out).typed(type, "of x's dtype").shaped(rows).writable().view<3>();
  require_own_memory(out, b, c);
  p.dt = in("dt", dt).floating().shaped({tokens, heads}).view<2>();
  p.a = in("A", a).floating().shaped({heads}).view<1>();
  if (d) p.d = in("D", *d).floating().shaped({heads}).view<1>();
  if (dt_bias) p.dt_bias = in("dt_bias", *dt_bias).floating().shaped({heads}).view<1>();
  p.softplus = softplus;

  p.routing = routing_of(in, "x", tokens, true);
  const Argument history = in("conv_state", conv_state);
  Conv conv = conv_of(in, p.routing, heads * dim + 2 * groups * dstate, history,
                      in("conv_weight", conv_weight), conv_bias);
  int64_t sequences = p.routing.sequences;
  const log::Rows own_rows =
      log::rows_of(cursors, optional_argument("log_rows", log_rows, state), sequences, state);
  log::Log entries =
      log::Tensors{keys, updates, scales, decays}.layer(layer, own_rows, log_heads, false, state);
  limit_length(p.routing, entries.capacity, "log");
  p.verifying = log::route_verify(in, p.routing, conv, history, conv_scratch, entries);
  const Argument counts = in("arrivals", arrivals);
  p.arrivals = counts.int32().shaped({kAny}).dense().data<unsigned>();
  require(counts.size(0) >= sequences * groups, "arrivals needs ", sequences * groups,
          " elements, one for each sequence and group, got ", counts.size(0));

  if (!Launch || sequences == 0 || tokens == 0) return;
  run_on_device_of(state, [&](const Device& device, cudaStream_t stream) {
    return run_deferred(p, conv, entries, device, stream);
  });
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
