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

// Launches the recurrence, with the conv before it and the norm after it where they are wanted.
// What lies between them comes from torch's allocator, so a CUDA graph keeps it.
class Launches {
 public:
  Launches(const Tensor& q, const Prefill& prefill, const Device& device, cudaStream_t stream)
      : q_(q), prefill_(prefill), device_(device), stream_(stream) {}

  cudaError_t in_chunks(const Params& p, const Conv& conv, const Norm& norm) {
    chunk::Pieces pieces = chunk::pieces_of(p, device_);
    if (pieces.count > 1) {
      const int64_t joints = int64_t{p.routing.sequences} * pieces.heads * pieces.count;
      pieces.joints = static_cast<chunk::Joint*>(allocate(joints * sizeof(chunk::Joint)));
    }
    const bool fused = chunk::takes_norm(p, pieces, norm, device_);
    return around(p, conv, fused ? Norm{} : norm, [&](const Params& inner) {
      return chunk::run(inner, prefill_, pieces, fused ? norm : Norm{}, device_, stream_);
    });
  }

  cudaError_t token_by_token(const Params& p, const Conv& conv, const Norm& norm) {
    return around(p, conv, norm, [&](const Params& inner) {
      return run_recurrent(inner, {}, prefill_, device_, stream_);
    });
  }

 private:
  template <typename Recurrence>
  cudaError_t around(const Params& p, const Conv& conv, const Norm& norm, Recurrence recurrence) {
    const int64_t size = q_.element_size(), head = p.value_dim * size;
    const auto values_at = [&](void* first, int64_t token_stride) -> View<4> {
      return {static_cast<char*>(first), {token_stride, p.group * head, head, size}, p.q.dtype};
    };
    Params inner = p;
    if (conv.weight) {
      const int64_t row = conv_channels(p) * size, keys = p.key_heads * (p.key_dim * size);
      char* const results = static_cast<char*>(allocate(p.routing.tokens * row));
      if (const cudaError_t status = run_prompt_conv(p, prefill_, conv, results, device_, stream_))
        return status;
      inner.q = inner.k = {results, {row, p.key_dim * size, size}, p.q.dtype};
      inner.k.data += keys;
      inner.v = values_at(results + 2 * keys, row);
    }
    if (!norm.z) return recurrence(inner);
    const int64_t row = p.key_heads * (p.group * head);
    inner.out = conv.weight ? inner.v : values_at(allocate(p.routing.tokens * row), row);
    if (const cudaError_t status = recurrence(inner)) return status;
    return run_prompt_norm(p, inner.out, norm, device_, stream_);
  }

  void* allocate(int64_t bytes) {
    return memory_.emplace_back(torch::stable::new_empty(q_, {bytes}, ScalarType::Byte)).data_ptr();
  }

  const Tensor& q_;
  const Prefill& prefill_;
  const Device& device_;
  const cudaStream_t stream_;
  std::vector<Tensor> memory_;
};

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
  require(conv_state.has_value() == conv_weight.has_value(),
          "conv_state and conv_weight need each other");
  require(conv_state || !conv_bias, "conv_bias needs conv_state and conv_weight");
  const Conv conv = conv_state ? conv_of(in.routing(), p.routing, conv_channels(p), *conv_state,
                                         *conv_weight, conv_bias)
                               : Conv{};
  const Prefill prefill =
      prefill_of(in, p.routing.sequences, has_initial_state, checkpoint_offsets, checkpoint_slots);

  const bool chosen = algorithm == "chunked", automatic = algorithm == "auto";
  require(chosen || automatic || algorithm == "recurrent",
          "algorithm must be 'auto', 'chunked' or 'recurrent', got '", algorithm, "'");
  if (!has_work(p)) return;
  const char* need = chunk::unmet_need(p, conv, norm);
  require(!chosen || !need, "algorithm 'chunked' needs ", need);

  if (!Launch) return;
  run_on_device_of(state, [&](const Device& device, cudaStream_t stream) {
    require(!chosen || device.warpgroup_mma,
            "algorithm 'chunked' needs a Hopper GPU and a build for 9.0a");
    const bool faster =
        !need && device.warpgroup_mma &&
        chunk::is_worth_chunks(p.routing.tokens, p.routing.sequences, p.gates.per_channel);
    Launches launches(q, prefill, device, stream);
    return chosen || (automatic && faster) ? launches.in_chunks(p, conv, norm)
                                           : launches.token_by_token(p, conv, norm);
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
