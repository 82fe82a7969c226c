// Checks the arguments of Mamba-2's prefill and registers it.
#include <torch/csrc/stable/ops.h>

#include "api/mamba_arguments.h"
#include "mamba/prefill/geometry.h"

namespace ebbtide::mamba {
namespace {

constexpr int64_t kAny = Shape::kAny;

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
  Prefill p{};
  const Argument inputs = in("x", x), pool = in("state", state), keys = in("B", b);
  const ScalarType type = inputs.shaped({kAny, kAny, kAny}).type();
  if (type != ScalarType::Half) inputs.typed(ScalarType::BFloat16, "bfloat16 or float16");
  const int64_t tokens = inputs.size(0), groups = keys.shaped({tokens, kAny, kAny}).size(1);
  p.sizes = sizes_of(pool.floating(), groups);
  const int64_t heads = pool.size(1), dim = p.sizes.dim, dstate = p.sizes.dstate;
  require(dim % prefill::kBlockRows == 0, "state's dim must be a multiple of ", prefill::kBlockRows,
          ", got ", dim);
  require(heads * dim <= kMaxPrefillRows, "state can have at most ", kMaxPrefillRows,
          " rows in all its heads, got ", heads * dim);
  p.state = pool.view<3>();

  const Shape rows{tokens, heads, dim}, channels{tokens, groups, dstate};
  p.x = inputs.shaped(rows).view<3>();
  // A copy needs an aligned address even for the zeros past a lone token.
  p.has_aligned_x = inputs.has_aligned_rows() && p.x.stride[0] % 16 == 0;
  p.b = keys.typed(type, "of x's dtype").shaped(channels).view<3>();
  p.c = in("C", c).typed(type, "of x's dtype").shaped(channels).view<3>();
  const Argument outputs = in("out", out);
  p.out = outputs.typed(type, "of x's dtype").shaped(rows).writable().view<3>();
  if (tokens > 0) outputs.aligned_rows();
  require_own_memory(out, b, c);
  p.dt = in("dt", dt).floating().shaped({tokens, heads}).view<2>();
  p.a = in("A", a).floating().shaped({heads}).view<1>();
  if (d)
    p.d = in("D", *d).floating().shaped(d->dim() == 2 ? Shape{heads, dim} : Shape{heads}).view<2>();
  if (dt_bias) p.dt_bias = in("dt_bias", *dt_bias).floating().shaped({heads}).view<1>();
  require(least_dt <= most_dt, "dt_limit must be in ascending order, got (", least_dt, ", ",
          most_dt, ")");
  p.softplus = softplus, p.least_dt = least_dt, p.most_dt = most_dt;

  p.routing = routing_of(in, "x", tokens, true);
  p.prompts =
      prompts_of(in, p.routing.sequences, has_initial_state, checkpoint_offsets, checkpoint_slots);
  require(conv_state.has_value() == conv_weight.has_value(),
          "conv_state and conv_weight need each other");
  require(conv_state || !conv_bias, "conv_bias needs conv_state and conv_weight");
  Conv conv{};
  if (conv_state) {
    conv = conv_of(in, p.routing, conv_channels(p.sizes), in("conv_state", *conv_state),
                   in("conv_weight", *conv_weight), conv_bias);
    // A CTA's conv reads the last inputs of the segment before its own.
    require(tokens == 0 || p.out.data != p.x.data, "with a conv, out can't be x");
  }

  if (!Launch || p.routing.sequences == 0 || tokens == 0) return;
  OptionalTensor workspace;  // from torch's allocator, so that a CUDA graph keeps it
  const Allocate allocate = [&](int64_t bytes) {
    return workspace.emplace(torch::stable::new_empty(state, {bytes}, ScalarType::Byte)).data_ptr();
  };
  run_on_device_of(state, [&](const Device& device, cudaStream_t stream) {
    return run_prefill(p, conv, allocate, device, stream);
  });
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
