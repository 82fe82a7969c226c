// A Mamba-2 layer's deferred steps and prefills in one call, on its projection as an engine holds
// it. ops/mamba_batch.py gives the arguments' meaning.
#include "api/mamba_prefill.h"
#include "api/mamba_step.h"

namespace ebbtide::mamba {
namespace {

template <bool Launch>
void mamba_batch(Tensor out, Tensor projected, Tensor state, Tensor conv_state, bool columns_first,
                 int64_t null_slot, int64_t groups, Tensor conv_weight, OptionalTensor conv_bias,
                 Tensor a, OptionalTensor d, OptionalTensor dt_bias, int64_t step_tokens,
                 OptionalTensor slots, OptionalTensor cu_seqlens, OptionalTensor num_accepted,
                 int64_t prompt_tokens, OptionalTensor prompt_slots,
                 OptionalTensor prompt_cu_seqlens, OptionalTensor has_initial_state,
                 OptionalTensor checkpoint_offsets, OptionalTensor checkpoint_slots,
                 OptionalTensor keys, OptionalTensor updates, OptionalTensor scales,
                 OptionalTensor decays, OptionalTensor cursors, int64_t layer,
                 OptionalTensor log_rows, OptionalTensor arrivals, OptionalTensor rand_seed,
                 int64_t philox_rounds) {
  const OptionalTensor none;
  const RoutingTensors in{state, slots, cu_seqlens, num_accepted, null_slot};
  const Sizes sizes = sizes_of(in("state", state), groups);
  const int64_t heads = state.size(1), rows = heads * sizes.dim, channels = groups * sizes.dstate;
  const Argument output = in("out", out).shaped({kAny, rows});
  const Argument packed = in("projected", projected).shaped({output.size(0), kAny});
  const int64_t first_x = packed.size(1) - (rows + 2 * channels + heads);
  require(first_x == 0 || first_x == rows, "projected must have ", packed.size(1) - first_x,
          " columns, or ", rows, " more for z, got ", packed.size(1));
  require(step_tokens >= 0 && prompt_tokens >= 0, "counts of tokens can't be negative, got ",
          step_tokens, " and ", prompt_tokens);
  const auto layer_of = [&](int64_t first, int64_t count) {
    const Argument own = packed.rows(first, count);
    const Shape by_head{heads, sizes.dim}, by_group{groups, sizes.dstate};
    return Layer{.out = output.rows(first, count).unflattened(1, 0, by_head),
                 .x = own.unflattened(1, first_x, by_head),
                 .dt = own.unflattened(1, first_x + rows + 2 * channels, {heads}),
                 .b = own.unflattened(1, first_x + rows, by_group),
                 .c = own.unflattened(1, first_x + rows + channels, by_group),
                 .a = a,
                 .d = d,
                 .dt_bias = dt_bias,
                 .softplus = true};
  };
  const Argument history = in("conv_state", conv_state).shaped(Shape::any(3));
  const ConvArguments conv{columns_first ? history.transposed(1, 2) : history,
                           in("conv_weight", conv_weight), conv_bias};

  // The steps and the prefills are both checked before either is launched.
  std::optional<StepCall> step;
  if (slots) {
    require(keys && updates && scales && decays && cursors && log_rows && arrivals,
            "steps need all of a log's tensors, log_rows and arrivals");
    const int64_t sequences = in("slots", *slots).shaped({kAny}).size(0);
    const StepArguments own{.rand_seed = rand_seed,
                            .philox_rounds = philox_rounds,
                            .arrivals = *arrivals,
                            .entries = {*keys, *updates, *scales, *decays},
                            .cursors = *cursors,
                            .log_rows = in("log_rows", *log_rows).shaped({kAny}).rows(0, sequences),
                            .layer = layer,
                            .conv_scratch = none};
    step.emplace(layer_of(0, step_tokens), in, conv, own);
  }
  std::optional<PrefillCall> prefill;
  if (prompt_slots) {
    prefill.emplace(layer_of(step_tokens, prompt_tokens),
                    RoutingTensors{state, prompt_slots, prompt_cu_seqlens, none, null_slot}, conv,
                    PromptArguments{has_initial_state, checkpoint_offsets, checkpoint_slots});
  }

  if (!Launch) return;
  run_on_device_of(state, [&](const Device& device, cudaStream_t stream) {
    const cudaError_t status = step && step->has_work() ? (*step)(device, stream) : cudaSuccess;
    if (status != cudaSuccess || !prefill || !prefill->has_work()) return status;
    return (*prefill)(device, stream);
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(ebbtide, m) {
  define_with_check(
      m,
      "_mamba_batch(Tensor(a!) out, Tensor projected, Tensor(b!) state, Tensor(c!) conv_state, "
      "bool columns_first, int null_slot, int groups, Tensor conv_weight, Tensor? conv_bias, "
      "Tensor A, Tensor? D, Tensor? dt_bias, int step_tokens, Tensor? slots, Tensor? cu_seqlens, "
      "Tensor? num_accepted, int prompt_tokens, Tensor? prompt_slots, Tensor? prompt_cu_seqlens, "
      "Tensor? has_initial_state, Tensor? checkpoint_offsets, Tensor? checkpoint_slots, "
      "Tensor(d!)? keys, Tensor(e!)? updates, Tensor(f!)? scales, Tensor(g!)? decays, "
      "Tensor(h!)? cursors, int layer, Tensor? log_rows, Tensor(i!)? arrivals, Tensor? rand_seed, "
      "int philox_rounds)");
}

STABLE_TORCH_LIBRARY_IMPL(ebbtide, CUDA, m) {
  m.impl("_mamba_batch", TORCH_BOX(&mamba_batch<true>));
}

STABLE_TORCH_LIBRARY_IMPL(ebbtide, CPU, m) {
  m.impl("_check__mamba_batch", TORCH_BOX(&mamba_batch<false>));
}

}  // namespace ebbtide::mamba
