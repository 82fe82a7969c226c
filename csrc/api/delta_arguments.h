// Checks the arguments that all delta-rule ops take.
#pragma once

#include <algorithm>
#include <cmath>
#include <span>
#include <string>

#include "api/step_arguments.h"
#include "delta/geometry.h"
#include "delta/params.h"

namespace ebbtide::delta {

constexpr int64_t kAny = Shape::kAny;

// The tensors that have a row for each token, in every op.
struct Operands {
  Argument out, q, k, v, g, beta;
};

inline Operands operands_of(const Tensor& out, const Tensor& state, const Tensor& q,
                            const Tensor& k, const Tensor& v, const Tensor& g, const Tensor& beta) {
  return {{"out", out, state}, {"q", q, state}, {"k", k, state},
          {"v", v, state},     {"g", g, state}, {"beta", beta, state}};
}

struct CommonArguments : Operands {
  const Tensor& state;
  const OptionalTensor &slots, &cu_seqlens, &num_accepted, &a_log, &dt_bias;
  std::optional<double> lower_bound;
  double beta_scale, scale;
  bool l2_norm;
  int64_t null_slot;

  Argument operator()(const char* name, const Tensor& tensor) const {
    return {name, tensor, state};
  }

  RoutingTensors routing() const { return {state, slots, cu_seqlens, num_accepted, null_slot}; }
};

// The layout of tensors with an entry per value head: [tokens, value heads, ...], or [tokens, key
// heads, group, ...] if v has that form.
struct HeadLayout {
  Shape leading;
  int group;

  template <int Rank>
  View<Rank> view(const Argument& argument) const {
    View<Rank> view = argument.view<Rank>();
    if (leading.size() == 2) {
      std::shift_right(view.stride + 1, view.stride + Rank, 1);
      view.stride[1] = view.stride[2] * group;
    }
    return view;
  }

  View<4> columns(const Argument& argument, int64_t count) const {
    return view<4>(argument.shaped(leading.followed_by(count)));
  }
};

inline void require_head_dim(const char* name, int64_t size, std::span<const int> sizes) {
  if (std::ranges::count(sizes, size)) return;
  std::string list = std::to_string(sizes.front());
  for (const int other : sizes.subspan(1)) {
    list += (other == sizes.back() ? " or " : ", ") + std::to_string(other);
  }
  require(false, "the head size of ", name, " must be ", list, ", got ", size);
}

inline Gates gates_of(const CommonArguments& in, const HeadLayout& heads, int64_t value_heads,
                      int64_t key_dim) {
  Gates gates{};
  const Argument& g = in.g;
  gates.per_channel = g.rank() > static_cast<int>(heads.leading.size());
  gates.g = heads.view<4>(
      g.floating().shaped(gates.per_channel ? heads.leading.followed_by(key_dim) : heads.leading));
  gates.beta = heads.view<3>(in.beta.floating().shaped(heads.leading));
  if (in.a_log) gates.a_log = in("A_log", *in.a_log).floating().shaped({value_heads}).view<1>();
  if (in.dt_bias) {
    require(in.a_log.has_value(), "dt_bias needs A_log");
    const Shape shape = gates.per_channel ? Shape{value_heads, key_dim} : Shape{value_heads};
    gates.dt_bias = in("dt_bias", *in.dt_bias).floating().shaped(shape).view<2>();
  }
  if (in.lower_bound) {
    require(in.a_log.has_value(), "lower_bound needs A_log");
    require(*in.lower_bound < 0 && std::isfinite(*in.lower_bound),
            "lower_bound must be negative and finite, got ", *in.lower_bound);
    gates.bounded = true;
    gates.lower_bound = *in.lower_bound;
  }
  gates.beta_scale = in.beta_scale;
  return gates;
}

// Checks the arguments and fills in Params, except for the output, whose type depends on the op.
inline std::pair<Params, HeadLayout> params_of(const CommonArguments& in, bool deferred = false) {
  const Argument &q = in.q, &k = in.k, &v = in.v;
  q.floating().shaped({kAny, kAny, kAny});
  const int64_t tokens = q.size(0), key_heads = q.size(1), key_dim = q.size(2);
  k.typed(in.q.type(), "of q's dtype").shaped({tokens, key_heads, key_dim});
  const bool grouped = v.rank() == 4;
  v.typed(in.q.type(), "of q's dtype")
      .shaped(grouped ? Shape{tokens, key_heads, kAny, kAny} : Shape{tokens, kAny, kAny});
  const int64_t value_heads = v.size(1) * (grouped ? v.size(2) : 1),
                value_dim = v.size(v.rank() - 1);
  require_head_dim("q", key_dim, kKeyDims);
  require_head_dim("v", value_dim, kValueDims);
  require(key_heads > 0 && value_heads > 0 && value_heads % key_heads == 0, "v's ", value_heads,
          " heads must be a positive multiple of q's ", key_heads);
  require(value_heads <= kMaxHeads, "v can have at most ", kMaxHeads, " heads, got ", value_heads);

  Params p{};
  p.key_heads = key_heads;
  p.group = value_heads / key_heads;
  p.key_dim = key_dim;
  p.value_dim = value_dim;
  const HeadLayout heads{grouped ? Shape{tokens, key_heads, p.group} : Shape{tokens, value_heads},
                         p.group};
  p.state = in("state", in.state)
                .floating()
                .shaped({kAny, value_heads, value_dim, key_dim})
                .writable()
                .aligned_matrices()
                .view<2>();
  p.routing = routing_of(in.routing(), "q", tokens, deferred);
  p.store = in.slots && in.slots->dim() == 2 ? Store::kSlotPerToken : Store::kInPlace;
  // Several CTAs read a head's q and k in no fixed order, so the output can't replace them.
  const char* out = in.out.data<char>();
  require(tokens == 0 || (out != q.data<char>() && out != k.data<char>()), "out can't be q or k");
  p.q = q.view<3>();
  p.k = k.view<3>();
  p.v = heads.view<4>(v);
  p.scale = in.scale;
  p.l2_norm = in.l2_norm;
  p.gates = gates_of(in, heads, value_heads, key_dim);
  return {p, heads};
}

// Checks an output that has q's dtype and v's shape.
inline View<4> output_of(const CommonArguments& in, const Params& p, const HeadLayout& heads) {
  return heads.columns(in.out.typed(in.q.type(), "of q's dtype").writable(), p.value_dim);
}

inline Conv conv_of(const CommonArguments& in, const Params& p, const ConvArguments& conv) {
  return conv_of(in.routing(), p.routing, conv_channels(p), conv);
}

struct NormArguments {
  Argument z;
  const Tensor& weight;
  double eps;
  bool sigmoid_gate;
  const OptionalTensor& out_scale;
};

// Checks the norm's arguments and the normalised output, which it sets in `p`.
inline Norm norm_of(const CommonArguments& in, Params& p, const HeadLayout& heads,
                    const NormArguments& given) {
  const auto& [z, weight, eps, sigmoid_gate, out_scale] = given;
  Norm norm{};
  norm.z = heads.columns(z.typed(in.q.type(), "of q's dtype"), p.value_dim);
  norm.weight = in("norm_weight", weight).floating().shaped({p.value_dim}).view<1>();
  require(eps > 0, "norm_eps must be positive, got ", eps);
  norm.eps = eps;
  norm.sigmoid_gate = sigmoid_gate;

  const Argument& output = in.out;
  if (out_scale) {
    in("out_scale", *out_scale).typed(ScalarType::Float, "float32");
    require(out_scale->numel() == 1, "out_scale must have one element, got ", out_scale->numel());
    norm.out_scale = static_cast<const float*>(out_scale->data_ptr());
    output.typed(ScalarType::Float8_e4m3fn, "float8_e4m3fn when out_scale is given");
  } else {
    output.typed(in.q.type(), "of q's dtype");
  }
  p.out = heads.columns(output.writable(), p.value_dim);
  return norm;
}

inline bool has_work(const Params& p) { return p.routing.sequences > 0 && p.routing.tokens > 0; }

}  // namespace ebbtide::delta
