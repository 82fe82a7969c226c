// A layer's decode steps and prefills in one call, on its projections and weights as an engine
// holds them. ops/delta_batch.py gives the arguments' meaning.
//
// Outside a CUDA graph, making these views in torch would cost the host more than the launches do.
#include "api/delta_prefill.h"
#include "api/delta_step.h"

namespace ebbtide::delta {
namespace {

struct Rows {
  Operands operands;
  Argument z;

  Rows part(int64_t first, int64_t count) const {
    const auto of = [&](const Argument& all) { return all.rows(first, count); };
    const auto& [out, q, k, v, g, beta] = operands;
    return {{of(out), of(q), of(k), of(v), of(g), of(beta)}, of(z)};
  }
};

// Finds the heads in a row of a layer's projections. The row holds them in one pack or, if it is
// interleaved, in one pack for each key head.
class Packing {
 public:
  Packing(const Argument& out, const Argument& state, int64_t key_heads, bool interleaved)
      : interleaved_(interleaved), key_heads_(key_heads) {
    value_heads_ = state.shaped(Shape::any(4)).size(1);
    value_dim_ = state.size(2), key_dim_ = state.size(3);
    require(key_heads > 0 && value_heads_ % key_heads == 0, "state's ", value_heads_,
            " heads must be a multiple of key_heads, which is ", key_heads);
    tokens_ = out.shaped({kAny, value_heads_, value_dim_}).size(0);
  }

  Argument output(const Argument& out) const {
    return interleaved_ ? out.unflattened(1, 0, {packs(), members()}) : out;
  }

  std::array<Argument, 4> qkvz(const Argument& rows, const OptionalArgument& z) const {
    const int64_t keys = key_heads_ / packs() * key_dim_, values = members() * value_dim_;
    const Shape key = interleaved_ ? Shape{key_dim_} : Shape{key_heads_, key_dim_};
    const Shape value{members(), value_dim_};
    const Argument all = in_packs(rows, 2 * keys + (z ? 1 : 2) * values);
    return {part(all, 0, key), part(all, keys, key), part(all, 2 * keys, value),
            z ? separate(*z, {tokens_, value_heads_, value_dim_})
              : part(all, 2 * keys + values, value)};
  }

  std::array<Argument, 2> g_and_beta(const Argument& rows, const OptionalArgument& beta) const {
    if (beta) {
      const Shape heads{tokens_, value_heads_};
      return {separate(rows, rows.rank() == 3 ? heads.followed_by(key_dim_) : heads),
              separate(*beta, heads)};
    }
    const Argument all = in_packs(rows, 2 * members());
    return {part(all, members(), {members()}), part(all, 0, {members()})};
  }

 private:
  int64_t packs() const { return interleaved_ ? key_heads_ : 1; }
  int64_t members() const { return value_heads_ / packs(); }

  Argument in_packs(const Argument& rows, int64_t width) const {
    rows.shaped({tokens_, packs() * width});
    return interleaved_ ? rows.unflattened(1, 0, {packs(), width}) : rows;
  }

  static Argument part(const Argument& all, int64_t first, const Shape& shape) {
    return all.unflattened(all.rank() - 1, first, shape);
  }

  Argument separate(const Argument& rows, const Shape& shape) const {
    require(!interleaved_, "interleaved projections hold their beta and z");
    return rows.shaped(shape);
  }

  const bool interleaved_;
  int64_t key_heads_, value_heads_, key_dim_, value_dim_, tokens_;
};

template <bool Launch>
void delta_batch(Tensor out, Tensor qkv, Tensor gates, OptionalTensor beta, OptionalTensor z,
                 bool interleaved, Tensor state, Tensor conv_state, bool columns_first,
                 int64_t null_slot, int64_t key_heads, Tensor conv_weight, OptionalTensor conv_bias,
                 OptionalTensor a_log, OptionalTensor dt_bias, std::optional<double> lower_bound,
                 double beta_scale, Tensor norm_weight, double norm_eps, bool sigmoid_gate,
                 OptionalTensor out_scale, int64_t step_tokens, OptionalTensor slots,
                 OptionalTensor cu_seqlens, OptionalTensor num_accepted, int64_t prompt_tokens,
                 OptionalTensor prompt_slots, OptionalTensor prompt_cu_seqlens,
                 OptionalTensor has_initial_state, OptionalTensor checkpoint_offsets,
                 OptionalTensor checkpoint_slots, std::string algorithm, OptionalTensor keys,
                 OptionalTensor updates, OptionalTensor scales, OptionalTensor decays,
                 OptionalTensor cursors, OptionalTensor log_rows, int64_t layer) {
  const auto in = [&](const char* name, const Tensor& tensor) {
    return Argument(name, tensor, state);
  };
  const Argument output = in("out", out);
  const Packing packing(output, in("state", state), key_heads, interleaved);
  const auto [q, k, v, out_gate] = packing.qkvz(in("qkv", qkv), optional_argument("z", z, state));
  const auto [g, own_beta] =
      packing.g_and_beta(in("gates", gates), optional_argument("beta", beta, state));
  const Rows all{{packing.output(output), q, k, v, g, own_beta}, out_gate};
  require(step_tokens >= 0 && prompt_tokens >= 0, "counts of tokens can't be negative, got ",
          step_tokens, " and ", prompt_tokens);
  const Argument history = in("conv_state", conv_state).shaped(Shape::any(3));
  const ConvArguments conv{columns_first ? history.transposed(1, 2) : history,
                           in("conv_weight", conv_weight).shaped({kAny, 1, kAny}).squeezed(1),
                           conv_bias};
  const double scale = std::pow(state.size(3), -0.5);
  const OptionalTensor none;
  const auto common = [&](const Rows& rows, const OptionalTensor& own_slots,
                          const OptionalTensor& starts, const OptionalTensor& accepted) {
    return CommonArguments{rows.operands, state,       own_slots,  starts, accepted, a_log,
                           dt_bias,       lower_bound, beta_scale, scale,  true,     null_slot};
  };
  const auto norm = [&](const Rows& rows) {
    return NormArguments{rows.z, norm_weight, norm_eps, sigmoid_gate, out_scale};
  };

  // The steps and the prefills are both checked before either is launched.
  std::optional<StepCall> step;
  if (slots) {
    std::optional<LogArguments> log;
    if (keys) {
      require(updates && scales && decays && cursors && log_rows,
              "a log needs all of its tensors, and log_rows");
      const int64_t sequences = in("slots", *slots).shaped({kAny}).size(0);
      log.emplace(LogArguments{{*keys, *updates, *scales, *decays},
                               *cursors,
                               in("log_rows", *log_rows).shaped({kAny}).rows(0, sequences),
                               layer,
                               none});
    }
    const Rows rows = all.part(0, step_tokens);
    step.emplace(common(rows, slots, cu_seqlens, num_accepted), conv, norm(rows), log);
  }
  std::optional<PrefillCall> prefill;
  if (prompt_slots) {
    const Rows rows = all.part(step_tokens, prompt_tokens);
    prefill.emplace(
        common(rows, prompt_slots, prompt_cu_seqlens, none),
        PromptArguments{has_initial_state, checkpoint_offsets, checkpoint_slots, algorithm}, conv,
        norm(rows));
  }

  if (!Launch) return;
  run_on_device_of(state, [&](const Device& device, cudaStream_t stream) {
    const cudaError_t status = step && step->has_work() ? (*step)(device, stream) : cudaSuccess;
    return status == cudaSuccess && prefill && prefill->has_work() ? (*prefill)(device, stream)
                                                                   : status;
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(ebbtide, m) {
  define_with_check(
      m,
      "_delta_batch(Tensor(a!) out, Tensor qkv, Tensor gates, Tensor? beta, Tensor? z, "
      "bool interleaved, Tensor(b!) state, Tensor(c!) conv_state, bool columns_first, "
      "int null_slot, int key_heads, Tensor conv_weight, Tensor? conv_bias, Tensor? A_log, "
      "Tensor? dt_bias, float? lower_bound, float beta_scale, Tensor norm_weight, float norm_eps, "
      "bool sigmoid_gate, Tensor? out_scale, int step_tokens, Tensor? slots, Tensor? cu_seqlens, "
      "Tensor? num_accepted, int prompt_tokens, Tensor? prompt_slots, Tensor? prompt_cu_seqlens, "
      "Tensor? has_initial_state, Tensor? checkpoint_offsets, Tensor? checkpoint_slots, "
      "str algorithm, Tensor(d!)? keys, Tensor(e!)? updates, Tensor(f!)? scales, "
      "Tensor(g!)? decays, Tensor(h!)? cursors, Tensor? log_rows, int layer)");
}

STABLE_TORCH_LIBRARY_IMPL(ebbtide, CUDA, m) {
  m.impl("_delta_batch", TORCH_BOX(&delta_batch<true>));
}

STABLE_TORCH_LIBRARY_IMPL(ebbtide, CPU, m) {
  m.impl("_check__delta_batch", TORCH_BOX(&delta_batch<false>));
}

}  // namespace ebbtide::delta
