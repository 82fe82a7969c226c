// Checks the arguments of the recurrence and the steps, and registers them.
#include <climits>

#include "delta/arguments.h"
#include "delta/kernels.h"
#include "log/arguments.h"

namespace ebbtide::delta {
namespace {

constexpr char kCommonSchema[] =
    "(Tensor(a!) out, Tensor(b!) state, Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, "
    "Tensor? slots, Tensor? cu_seqlens, Tensor? num_accepted, Tensor? A_log, Tensor? dt_bias, "
    "float? lower_bound, float beta_scale, float scale, bool l2_norm, int null_slot, ";

template <bool Launch>
void recurrent_delta_rule(Tensor out, Tensor state, Tensor q, Tensor k, Tensor v, Tensor g,
                          Tensor beta, OptionalTensor slots, OptionalTensor cu_seqlens,
                          OptionalTensor num_accepted, OptionalTensor a_log, OptionalTensor dt_bias,
                          std::optional<double> lower_bound, double beta_scale, double scale,
                          bool l2_norm, int64_t null_slot, bool update_state,
                          OptionalTensor scratch_states, OptionalTensor scratch_rows) {
  const Common in{out,        state,        q,     k,       v,           g,          beta,  slots,
                  cu_seqlens, num_accepted, a_log, dt_bias, lower_bound, beta_scale, scale, l2_norm,
                  null_slot};
  auto [p, heads] = params_of(in, Kernels::kRecurrent);
  p.out = output_of(in, p, heads);

  Scratch scratch{};
  require(scratch_states || !scratch_rows, "scratch_rows needs scratch");
  if (scratch_states) {
    require(!update_state,
            "scratch takes the states in place of the pool: pass update_state=False");
    const Argument states = in("scratch", *scratch_states);
    const int64_t rows = scratch_rows ? kAny : p.routing.sequences;
    scratch.states = states.typed(state.scalar_type(), "of state's dtype")
                         .shaped({rows, kAny, state.size(1), p.value_dim, p.key_dim})
                         .writable()
                         .aligned_matrices()
                         .view<3>();
    scratch.row_count = std::min<int64_t>(states.size(0), INT_MAX);
    if (scratch_rows) {
      scratch.rows =
          in("scratch_rows", *scratch_rows).int32().shaped({p.routing.sequences}).view<1>();
    }
    limit_length(p.routing, states.size(1), "scratch");
  }
  if (!update_state) p.store = scratch_states ? Store::kScratch : Store::kNowhere;
  if (p.store == Store::kSlotPerToken) limit_length(p.routing, p.routing.slot_columns, "slots");

  if (!Launch || !has_work(p)) return;
  run_on_device_of(state, [&](const Device& device, cudaStream_t stream) {
    return run_recurrent(p, scratch, {}, device, stream);
  });
}

template <bool Launch>
void fused_delta_step(Tensor out, Tensor state, Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta,
                      OptionalTensor slots, OptionalTensor cu_seqlens, OptionalTensor num_accepted,
                      OptionalTensor a_log, OptionalTensor dt_bias,
                      std::optional<double> lower_bound, double beta_scale, double scale,
                      bool l2_norm, int64_t null_slot, Tensor conv_state, Tensor conv_weight,
                      OptionalTensor conv_bias, Tensor z, Tensor norm_weight, double norm_eps,
                      bool sigmoid_gate, OptionalTensor out_scale) {
  const Common in{out,        state,        q,     k,       v,           g,          beta,  slots,
                  cu_seqlens, num_accepted, a_log, dt_bias, lower_bound, beta_scale, scale, l2_norm,
                  null_slot};
  auto [p, heads] = params_of(in, Kernels::kFusedStep);
  limit_length(p.routing, kStagedTokens, "the fused step");
  if (p.store == Store::kSlotPerToken) limit_length(p.routing, p.routing.slot_columns, "slots");
  const Conv conv =
      conv_of(in.routing(), p.routing, conv_channels(p), conv_state, conv_weight, conv_bias);
  const Norm norm = norm_of(in, p, heads, z, norm_weight, norm_eps, sigmoid_gate, out_scale);

  if (!Launch || !has_work(p)) return;
  run_on_device_of(state, [&](const Device& device, cudaStream_t stream) {
    return run_step(p, conv, norm, device, stream);
  });
}

template <bool Launch>
void deferred_delta_step(Tensor out, Tensor state, Tensor q, Tensor k, Tensor v, Tensor g,
                         Tensor beta, OptionalTensor slots, OptionalTensor cu_seqlens,
                         OptionalTensor num_accepted, OptionalTensor a_log, OptionalTensor dt_bias,
                         std::optional<double> lower_bound, double beta_scale, double scale,
                         bool l2_norm, int64_t null_slot, Tensor conv_state, Tensor conv_weight,
                         OptionalTensor conv_bias, Tensor z, Tensor norm_weight, double norm_eps,
                         bool sigmoid_gate, OptionalTensor out_scale, Tensor keys, Tensor updates,
                         Tensor scales, Tensor decays, Tensor cursors, OptionalTensor log_rows,
                         int64_t layer) {
  const Common in{out,        state,        q,     k,       v,           g,          beta,  slots,
                  cu_seqlens, num_accepted, a_log, dt_bias, lower_bound, beta_scale, scale, l2_norm,
                  null_slot};
  auto [p, heads] = params_of(in, Kernels::kDeferredStep);
  const Conv conv =
      conv_of(in.routing(), p.routing, conv_channels(p), conv_state, conv_weight, conv_bias);
  const Norm norm = norm_of(in, p, heads, z, norm_weight, norm_eps, sigmoid_gate, out_scale);
  int64_t sequences = p.routing.sequences;
  const log::Log entries = log::Tensors{keys, updates, scales, decays}.layer(
      layer, log::rows_of(cursors, log_rows, sequences, state),
      {p.key_heads, p.group, p.key_dim, p.value_dim}, p.gates.per_channel, state);
  limit_length(p.routing, entries.capacity, "log");
  if (num_accepted) {
    p.store = Store::kSlotPerToken;
    route_deferred_verify(p.routing, conv, conv_state);
  }

  if (!Launch || !has_work(p)) return;
  run_on_device_of(state, [&](const Device& device, cudaStream_t stream) {
    return run_deferred(p, conv, norm, entries, device, stream);
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(ebbtide, m) {
  const auto define = [&](const std::string& name, const std::string& own_arguments) {
    define_with_check(m, name + kCommonSchema + own_arguments + ")");
  };
  const std::string conv_and_norm =
      "Tensor(c!) conv_state, Tensor conv_weight, Tensor? conv_bias, Tensor z, "
      "Tensor norm_weight, float norm_eps, bool sigmoid_gate, Tensor? out_scale";
  define("recurrent_delta_rule", "bool update_state, Tensor(c!)? scratch, Tensor? scratch_rows");
  define("fused_delta_step", conv_and_norm);
  define("deferred_delta_step",
         conv_and_norm +
             ", Tensor(d!) keys, Tensor(e!) updates, Tensor(f!) scales, Tensor(g!) decays, "
             "Tensor(h!) cursors, Tensor? log_rows, int layer");
}

STABLE_TORCH_LIBRARY_IMPL(ebbtide, CUDA, m) {
  m.impl("recurrent_delta_rule", TORCH_BOX(&recurrent_delta_rule<true>));
  m.impl("fused_delta_step", TORCH_BOX(&fused_delta_step<true>));
  m.impl("deferred_delta_step", TORCH_BOX(&deferred_delta_step<true>));
}

STABLE_TORCH_LIBRARY_IMPL(ebbtide, CPU, m) {
  m.impl("_check_recurrent_delta_rule", TORCH_BOX(&recurrent_delta_rule<false>));
  m.impl("_check_fused_delta_step", TORCH_BOX(&fused_delta_step<false>));
  m.impl("_check_deferred_delta_step", TORCH_BOX(&deferred_delta_step<false>));
}

}  // namespace ebbtide::delta
