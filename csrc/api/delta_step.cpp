// Checks the arguments of the recurrence and the steps, and registers them.
#include "api/delta_step.h"

#include <climits>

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
                          OptionalTensor scratch_states, OptionalTensor scratch_rows,
                          OptionalTensor scratch_updates, OptionalTensor scratch_keys,
                          OptionalTensor scratch_log_decays) {
  const CommonArguments in{operands_of(out, state, q, k, v, g, beta),
                           state,
                           slots,
                           cu_seqlens,
                           num_accepted,
                           a_log,
                           dt_bias,
                           lower_bound,
                           beta_scale,
                           scale,
                           l2_norm,
                           null_slot};
  auto [p, heads] = params_of(in);
  p.out = output_of(in, p, heads);

  Scratch scratch{};
  const bool has_terms = scratch_updates || scratch_keys || scratch_log_decays;
  require(scratch_states || has_terms || !scratch_rows, "scratch_rows needs scratch");
  require(!update_state || !(scratch_states || has_terms),
          "scratch takes the states in place of the pool: pass update_state=False");
  // A scratch tensor's first two axes are rows and tokens.
  const auto take_extents = [&](const char* name, const Tensor& tensor) {
    scratch.row_count = std::min<int64_t>(tensor.size(0), INT_MAX);
    limit_length(p.routing, tensor.size(1), name);
  };
  const int64_t rows = scratch_rows ? kAny : p.routing.sequences, value_heads = state.size(1);
  if (scratch_states) {
    scratch.states = in("scratch", *scratch_states)
                         .typed(state.scalar_type(), "of state's dtype")
                         .shaped({rows, kAny, value_heads, p.value_dim, p.key_dim})
                         .writable()
                         .aligned_matrices()
                         .view<3>();
    take_extents("scratch", *scratch_states);
  }
  if (has_terms) {
    require(scratch_updates && scratch_keys && scratch_log_decays,
            "scratch_updates, scratch_keys and scratch_log_decays need each other");
    require(!scratch_states, "pass either scratch or scratch_updates");
    require(!p.gates.per_channel, "scratch_updates needs one g for each head");
    const auto term = [&](const char* name, const Tensor& tensor, const Shape& shape) {
      return in(name, tensor).typed(ScalarType::Float, "float32").shaped(shape).writable();
    };
    const Argument decays =
        term("scratch_log_decays", *scratch_log_decays, {rows, kAny, value_heads});
    const Shape leading{decays.size(0), decays.size(1), value_heads};
    const auto vectors = [&](const char* name, const Tensor& tensor, int size) {
      return term(name, tensor, leading.followed_by(size)).aligned_rows().template view<3>();
    };
    scratch.log_decays = decays.view<3>();
    scratch.updates = vectors("scratch_updates", *scratch_updates, p.value_dim);
    scratch.keys = vectors("scratch_keys", *scratch_keys, p.key_dim);
    take_extents("scratch_updates", *scratch_updates);
  }
  if (scratch_rows) {
    scratch.rows =
        in("scratch_rows", *scratch_rows).int32().shaped({p.routing.sequences}).view<1>();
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
  const CommonArguments in{operands_of(out, state, q, k, v, g, beta),
                           state,
                           slots,
                           cu_seqlens,
                           num_accepted,
                           a_log,
                           dt_bias,
                           lower_bound,
                           beta_scale,
                           scale,
                           l2_norm,
                           null_slot};
  const StepCall step(in, {in("conv_state", conv_state), in("conv_weight", conv_weight), conv_bias},
                      {in("z", z), norm_weight, norm_eps, sigmoid_gate, out_scale}, std::nullopt);
  if (Launch && step.has_work()) run_on_device_of(state, step);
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
                         int64_t layer, OptionalTensor conv_scratch) {
  const CommonArguments in{operands_of(out, state, q, k, v, g, beta),
                           state,
                           slots,
                           cu_seqlens,
                           num_accepted,
                           a_log,
                           dt_bias,
                           lower_bound,
                           beta_scale,
                           scale,
                           l2_norm,
                           null_slot};
  const LogArguments log{{keys, updates, scales, decays},
                         cursors,
                         optional_argument("log_rows", log_rows, state),
                         layer,
                         conv_scratch};
  const StepCall step(in, {in("conv_state", conv_state), in("conv_weight", conv_weight), conv_bias},
                      {in("z", z), norm_weight, norm_eps, sigmoid_gate, out_scale}, log);
  if (Launch && step.has_work()) run_on_device_of(state, step);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(ebbtide, m) {
  const auto define = [&](const std::string& name, const std::string& own_arguments) {
    define_with_check(m, name + kCommonSchema + own_arguments + ")");
  };
  const std::string conv_and_norm =
      "Tensor(c!) conv_state, Tensor conv_weight, Tensor? conv_bias, Tensor z, "
      "Tensor norm_weight, float norm_eps, bool sigmoid_gate, Tensor? out_scale";
  define("recurrent_delta_rule",
         "bool update_state, Tensor(c!)? scratch, Tensor? scratch_rows, "
         "Tensor(d!)? scratch_updates=None, Tensor(e!)? scratch_keys=None, "
         "Tensor(f!)? scratch_log_decays=None");
  define("fused_delta_step", conv_and_norm);
  define("deferred_delta_step",
         conv_and_norm +
             ", Tensor(d!) keys, Tensor(e!) updates, Tensor(f!) scales, Tensor(g!) decays, "
             "Tensor(h!) cursors, Tensor? log_rows, int layer, Tensor(i!)? conv_scratch=None");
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
