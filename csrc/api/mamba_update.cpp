// Checks the arguments of selective_state_update and registers it.
#include "api/mamba_arguments.h"

namespace ebbtide::mamba {
namespace {

template <int Rank>
View<Rank> with_unit_axis(View<Rank> view, int axis) {
  std::shift_right(view.stride + axis, view.stride + Rank, 1);
  view.stride[axis] = 0;
  return view;
}

// Inputs lead with [sequences], [sequences, tokens] or, if they are ragged, [tokens].
struct TokenLayout {
  Shape leading;
  bool ragged;

  View<4> view(const Argument& argument, int64_t heads, int64_t size) const {
    const View<4> view = argument.shaped(leading.followed_by(heads).followed_by(size)).view<4>();
    return leading.size() == 2 ? view : with_unit_axis(view, ragged ? 0 : 1);
  }
};

struct IndexTensors {
  const OptionalTensor &sources, &destinations, &cu_seqlens, &num_accepted;
  const OptionalTensor &snapshot_rows, &parents;
};

// Limits a sequence's tokens. It raises if the host knows the lengths; the kernel checks ragged
// ones against the same limit.
void limit_length(UpdateRouting& routing, int64_t limit, const char* source) {
  require(routing.cu_seqlens || routing.tokens <= limit, source, " allows ", limit,
          " tokens a sequence, got ", routing.tokens);
  routing.max_length = std::min<int64_t>(routing.max_length, limit);
}

UpdateRouting routing_of(const IndexTensors& in, const TokenLayout& layout, const Tensor& state) {
  UpdateRouting routing{};
  int64_t sequences = layout.leading[0];
  const int64_t tokens = layout.ragged || layout.leading.size() == 2 ? layout.leading.back() : 1;
  if (in.cu_seqlens) {
    const Argument starts("cu_seqlens", *in.cu_seqlens, state);
    routing.cu_seqlens = starts.integer().shaped({kAny}).view<1>();
    require(starts.size(0) > 0, "cu_seqlens must have one more entry than there are sequences");
    sequences = starts.size(0) - 1;
  }
  require(sequences <= kMaxSequences, "a call takes at most ", kMaxSequences, " sequences, got ",
          sequences);
  require(tokens <= kMaxTokens, "a call takes at most ", kMaxTokens, " tokens, got ", tokens);
  routing.sequences = sequences, routing.tokens = routing.max_length = tokens;

  // Rows past the last sequence are ignored.
  const auto rows_of = [&](const char* name, const Tensor& tensor, int rank) {
    const Argument rows(name, tensor, state);
    rows.integer().shaped(Shape::any(rank));
    require(rows.size(0) >= sequences, name, " needs ", sequences,
            " rows, one for each sequence, got ", rows.size(0));
    require(rank == 1 || rows.size(1) > 0, name, " must have at least one column");
    return rows;
  };
  const auto list = [&](const char* name, const Tensor& tensor) {
    return rows_of(name, tensor, 1).view<1>();
  };
  const auto table = [&](const char* name, const Tensor& tensor) {
    return rows_of(name, tensor, tensor.dim() < 2 ? 1 : 2).view<2>();
  };
  const bool has_columns = in.sources && in.sources->dim() == 2;
  if (in.sources) {
    routing.sources = table("state_batch_indices", *in.sources);
  } else {
    require(sequences <= state.size(0), "without state_batch_indices, state needs ", sequences,
            " rows, one for each sequence, got ", state.size(0));
  }
  routing.source_columns = has_columns ? std::min<int64_t>(in.sources->size(1), INT_MAX) : 1;
  if (in.num_accepted) {
    require(has_columns,
            "num_accepted_tokens needs state_batch_indices of shape [sequences, tokens]");
    routing.num_accepted = list("num_accepted_tokens", *in.num_accepted);
  }
  if (in.destinations) {
    routing.destinations = table("dst_state_batch_indices", *in.destinations);
    routing.slot_per_token = in.destinations->dim() == 2;
    if (routing.slot_per_token) {
      limit_length(routing, in.destinations->size(1), "dst_state_batch_indices");
    }
  }
  if (in.snapshot_rows)
    routing.snapshot_rows = list("intermediate_state_indices", *in.snapshot_rows);
  if (in.parents) {
    routing.parents = rows_of("retrieve_parent_token", *in.parents, 2).view<2>();
    limit_length(routing, in.parents->size(1), "retrieve_parent_token");
  }
  return routing;
}

// `rows` is the states' shape without dstate.
Pool pool_of(const Argument& states, const char* scales_name, const OptionalTensor& scales,
             const Shape& rows, const Tensor& anchor) {
  const bool quantised = anchor.scalar_type() == ScalarType::Short;
  require(quantised == scales.has_value(), scales_name,
          quantised ? " is needed with an int16 state" : " needs an int16 state");
  Pool pool{states.view<3>(), {}, static_cast<int>(std::min<int64_t>(states.size(0), INT_MAX))};
  if (scales) {
    const Argument own(scales_name, *scales, anchor);
    pool.scales = own.typed(ScalarType::Float, "float32").shaped(rows).writable().view<4>();
  }
  return pool;
}

// "auto" means the simple algorithm, which measures fastest or level with the vertical one.
Algorithm algorithm_named(const std::string& name) {
  if (name == "vertical") return Algorithm::kVertical;
  if (name == "horizontal") return Algorithm::kHorizontal;
  require(name == "auto" || name == "simple" || name == "async_horizontal",
          "algorithm must be 'auto', 'simple', 'vertical' or 'horizontal', got '", name, "'");
  return Algorithm::kSimple;
}

template <bool Launch>
void selective_state_update(Tensor out, Tensor state, Tensor x, Tensor dt, Tensor a, Tensor b,
                            Tensor c, OptionalTensor d, OptionalTensor z, OptionalTensor dt_bias,
                            bool softplus, OptionalTensor sources, OptionalTensor destinations,
                            OptionalTensor cu_seqlens, OptionalTensor num_accepted,
                            int64_t pad_slot, bool disable_update, OptionalTensor state_scale,
                            OptionalTensor snapshots, OptionalTensor snapshot_rows,
                            OptionalTensor snapshot_scales, OptionalTensor parents,
                            OptionalTensor rand_seed, int64_t philox_rounds, std::string name) {
  const auto in = [&](const char* label, const Tensor& tensor) {
    return Argument(label, tensor, state);
  };
  const Algorithm algorithm = algorithm_named(name);
  const bool dense_tokens = x.dim() == 4;
  require(!dense_tokens || !cu_seqlens, "with cu_seqlens, x must be [tokens, heads, dim]");
  in("x", x).shaped(Shape::any(dense_tokens ? 4 : 3));
  in("B", b).shaped(Shape::any(x.dim()));
  const TokenLayout layout{dense_tokens ? Shape{x.size(0), x.size(1)} : Shape{x.size(0)},
                           cu_seqlens.has_value()};

  Update p{};
  const Argument pool = in("state", state);
  if (state.scalar_type() != ScalarType::Short) pool.floating();
  p.sizes = sizes_of(pool, b.size(b.dim() - 2));
  const int64_t heads = state.size(1), dim = p.sizes.dim, dstate = p.sizes.dstate;
  p.group_heads = Divisor::of(p.sizes.group_heads);
  p.pool = pool_of(pool, "state_scale", state_scale, {state.size(0), heads, dim}, state);
  p.pool.states = with_unit_axis(p.pool.states, 1);
  p.pool.scales = with_unit_axis(p.pool.scales, 1);
  p.rounding = rounding_of(rand_seed, philox_rounds, state);

  p.x = layout.view(in("x", x).floating(), heads, dim);
  p.dt = layout.view(in("dt", dt).floating(), heads, dim);
  p.b = layout.view(in("B", b).floating(), p.sizes.groups, dstate);
  p.c = layout.view(in("C", c).floating(), p.sizes.groups, dstate);
  if (z) p.z = layout.view(in("z", *z).floating(), heads, dim);
  p.out = layout.view(in("out", out).floating().writable(), heads, dim);
  if (out.numel() > 0) require_own_memory(out.data_ptr(), b.data_ptr(), c.data_ptr());
  p.a = Argument("A", a, state).floating().shaped({heads, dim, dstate}).view<3>();
  if (d) p.d = Argument("D", *d, state).floating().shaped({heads, dim}).view<2>();
  if (dt_bias)
    p.dt_bias = Argument("dt_bias", *dt_bias, state).floating().shaped({heads, dim}).view<2>();
  p.softplus = softplus;

  p.routing = routing_of({sources, destinations, cu_seqlens, num_accepted, snapshot_rows, parents},
                         layout, state);
  p.routing.pad_slot = pad_slot >= 0 && pad_slot <= INT_MAX ? pad_slot : -1;
  p.routing.updates_pool = !disable_update;
  if (snapshots) {
    require(!destinations, "pass intermediate_states_buffer or dst_state_batch_indices, not both");
    const Argument buffer = in("intermediate_states_buffer", *snapshots);
    buffer.typed(state.scalar_type(), "of state's dtype").shaped({kAny, kAny, heads, dim, dstate});
    p.snapshots = pool_of(buffer.writable().aligned_matrices(), "intermediate_state_scales",
                          snapshot_scales, {buffer.size(0), buffer.size(1), heads, dim}, state);
    limit_length(p.routing, buffer.size(1), "intermediate_states_buffer");
  }
  require(snapshots || !snapshot_scales, "intermediate_state_scales needs its buffer");
  require(!parents || snapshots || (p.routing.slot_per_token && !disable_update),
          "retrieve_parent_token needs each token's state to be stored, in "
          "intermediate_states_buffer or by dst_state_batch_indices");

  if (!Launch || p.routing.sequences == 0 || p.routing.tokens == 0) return;
  run_on_device_of(state, [&](const Device& device, cudaStream_t stream) {
    if (algorithm == Algorithm::kSimple) return run_simple(p, stream);
    require(arch_for(device.compute).bulk_copies, "algorithm '", name,
            "' needs code for compute capability 9.0 or newer; use 'simple' or 'auto'");
    return algorithm == Algorithm::kVertical ? run_vertical(p, stream) : run_horizontal(p, stream);
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(ebbtide, m) {
  define_with_check(
      m,
      "selective_state_update(Tensor(a!) out, Tensor(b!) state, Tensor x, Tensor dt, Tensor A, "
      "Tensor B, Tensor C, Tensor? D, Tensor? z, Tensor? dt_bias, bool dt_softplus, "
      "Tensor? state_batch_indices, Tensor? dst_state_batch_indices, Tensor? cu_seqlens, "
      "Tensor? num_accepted_tokens, int pad_slot_id, bool disable_state_update, "
      "Tensor(c!)? state_scale, Tensor(d!)? intermediate_states_buffer, "
      "Tensor? intermediate_state_indices, Tensor(e!)? intermediate_state_scales, "
      "Tensor? retrieve_parent_token, Tensor? rand_seed, int philox_rounds, str algorithm)");
}

STABLE_TORCH_LIBRARY_IMPL(ebbtide, CUDA, m) {
  m.impl("selective_state_update", TORCH_BOX(&selective_state_update<true>));
}

STABLE_TORCH_LIBRARY_IMPL(ebbtide, CPU, m) {
  m.impl("_check_selective_state_update", TORCH_BOX(&selective_state_update<false>));
}

}  // namespace ebbtide::mamba
