// Checks the arguments of the delta rule's prefill, chooses its kernel and registers it.
#include <torch/csrc/stable/ops.h>

#include "delta/arguments.h"
#include "delta/chunk/kernel.h"
#include "delta/kernels.h"

namespace ebbtide::delta {
namespace {

Prefill prefill_of(const Common& in, int64_t sequences, const OptionalTensor& has_initial_state,
                   const OptionalTensor& offsets, const OptionalTensor& slots) {
  Prefill prefill{};
  if (has_initial_state) {
    prefill.has_initial_state = in("has_initial_state", *has_initial_state)
                                    .typed(ScalarType::Bool, "bool")
                                    .shaped({sequences})
                                    .view<1>();
  }
  require(offsets.has_value() == slots.has_value(),
          "checkpoint_offsets and checkpoint_slots need each other");
  if (offsets) {
    prefill.checkpoint_offsets =
        in("checkpoint_offsets", *offsets).int32().shaped({sequences}).view<1>();
    prefill.checkpoint_slots = in("checkpoint_slots", *slots).int32().shaped({sequences}).view<1>();
  }
  return prefill;
}

// The joints' memory comes from torch's allocator, so a CUDA graph keeps it.
cudaError_t run_chunks(const Params& p, const Prefill& prefill, const Norm& norm,
                       const Tensor& anchor, const Device& device, cudaStream_t stream) {
  chunk::Pieces pieces = chunk::pieces_of(p, device);
  OptionalTensor memory;
  if (pieces.count > 1) {
    const int64_t bytes = sizeof(chunk::Joint) * p.routing.sequences * pieces.heads * pieces.count;
    memory = torch::stable::new_empty(anchor, {bytes}, ScalarType::Byte);
    pieces.joints = static_cast<chunk::Joint*>(memory->data_ptr());
  }
  return chunk::run(p, prefill, pieces, norm, device, stream);
}

cudaError_t run_tokens(const Params& p, const Prefill& prefill, const Norm& norm, const Tensor& q,
                       const Device& device, cudaStream_t stream) {
  if (!norm.z) return run_recurrent(p, {}, prefill, device, stream);
  const Tensor outputs =
      torch::stable::new_empty(q, {p.routing.tokens, p.key_heads, p.group, p.value_dim});
  Params before_norm = p;
  before_norm.out = Argument("out", outputs, q).view<4>();
  if (const cudaError_t status = run_recurrent(before_norm, {}, prefill, device, stream))
    return status;
  return run_norm(p, before_norm.out, norm, stream);
}

template <bool Launch>
void prefill_delta_rule(Tensor out, Tensor state, Tensor q, Tensor k, Tensor v, Tensor g,
                        Tensor beta, OptionalTensor slots, OptionalTensor cu_seqlens,
                        OptionalTensor a_log, OptionalTensor dt_bias,
                        std::optional<double> lower_bound, double beta_scale, double scale,
                        bool l2_norm, int64_t null_slot, OptionalTensor has_initial_state,
                        OptionalTensor checkpoint_offsets, OptionalTensor checkpoint_slots,
                        std::string algorithm, OptionalTensor z, OptionalTensor norm_weight,
                        double norm_eps, bool sigmoid_gate, OptionalTensor out_scale) {
  const OptionalTensor no_drafts;
  const Common in{out,         state,      q,          k,         v,        g,
                  beta,        slots,      cu_seqlens, no_drafts, a_log,    dt_bias,
                  lower_bound, beta_scale, scale,      l2_norm,   null_slot};
  if (slots) in("slots", *slots).shaped({kAny});
  auto [p, heads] = params_of(in, Kernels::kRecurrent);
  require(z.has_value() == norm_weight.has_value(), "z and norm_weight need each other");
  require(z || !out_scale, "out_scale needs z and norm_weight");
  const Norm norm =
      z ? norm_of(in, p, heads, *z, *norm_weight, norm_eps, sigmoid_gate, out_scale) : Norm{};
  if (!z) p.out = output_of(in, p, heads);
  const Prefill prefill =
      prefill_of(in, p.routing.sequences, has_initial_state, checkpoint_offsets, checkpoint_slots);

  const bool chosen = algorithm == "chunked", automatic = algorithm == "auto";
  require(chosen || automatic || algorithm == "recurrent",
          "algorithm must be 'auto', 'chunked' or 'recurrent', got '", algorithm, "'");
  if (!has_work(p)) return;
  const char* need = chunk::unmet_need(p, norm);
  require(!chosen || !need, "algorithm 'chunked' needs ", need);

  if (!Launch) return;
  run_on_device_of(state, [&](const Device& device, cudaStream_t stream) {
    require(!chosen || device.warpgroup_mma,
            "algorithm 'chunked' needs a Hopper GPU and a build for 9.0a");
    const bool faster =
        !need && device.warpgroup_mma &&
        chunk::is_worth_chunks(p.routing.tokens, p.routing.sequences, p.gates.per_channel);
    return chosen || (automatic && faster) ? run_chunks(p, prefill, norm, state, device, stream)
                                           : run_tokens(p, prefill, norm, q, device, stream);
  });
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
      "bool sigmoid_gate=False, Tensor? out_scale=None)");
}

STABLE_TORCH_LIBRARY_IMPL(ebbtide, CUDA, m) {
  m.impl("prefill_delta_rule", TORCH_BOX(&prefill_delta_rule<true>));
}

STABLE_TORCH_LIBRARY_IMPL(ebbtide, CPU, m) {
  m.impl("_check_prefill_delta_rule", TORCH_BOX(&prefill_delta_rule<false>));
}

}  // namespace ebbtide::delta
