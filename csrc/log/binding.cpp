// Checks the arguments of the ops that work on a log between steps, and registers them.
#include "common/step_arguments.h"
#include "log/arguments.h"
#include "log/kernels.h"

namespace ebbtide::log {
namespace {

constexpr int64_t kAny = Shape::kAny;

template <bool Launch>
void commit_log(Tensor cursors, OptionalTensor log_rows, OptionalTensor num_accepted) {
  int64_t sequences = kAny;
  const Rows rows = rows_of(cursors, log_rows, sequences, cursors);
  View<1> accepted;
  if (num_accepted) {
    accepted =
        Argument("num_accepted", *num_accepted, cursors).int32().shaped({sequences}).view<1>();
  }
  if (!Launch || sequences == 0) return;
  run_on_device_of(cursors, [&](const Device&, cudaStream_t stream) {
    return run_commit(rows, accepted, sequences, stream);
  });
}

Heads heads_of(const Argument& state, const Argument& keys) {
  state.floating().shaped({kAny, kAny, kAny, kAny});
  keys.shaped({kAny, kAny, kAny, kAny, kAny});
  const int64_t key_heads = keys.size(2), value_heads = state.size(1);
  require(
      key_heads > 0 && value_heads > 0 && value_heads % key_heads == 0 && value_heads <= kMaxHeads,
      "the ", value_heads, " heads of states must be a positive multiple of log's ", key_heads,
      " key heads, and at most ", kMaxHeads);
  const auto size = [&](int axis) -> int { return std::min<int64_t>(state.size(axis), INT_MAX); };
  return {static_cast<int>(key_heads), static_cast<int>(value_heads / key_heads), size(3), size(2)};
}

// [sequences] for all layers, or [layers, sequences].
View<2> slots_of(const Argument& slots, int64_t layers, int64_t sequences) {
  if (slots.int32().rank() > 1) return slots.shaped({layers, sequences}).view<2>();
  const View<1> shared = slots.shaped({sequences}).view<1>();
  return {shared.data, {0, shared.stride[0]}, shared.dtype};
}

// In place without `destinations`, which also empties the logs.
template <bool Launch>
void write_log_states(std::vector<Tensor> states, Tensor keys, Tensor updates, Tensor scales,
                      Tensor decays, Tensor cursors, OptionalTensor log_rows, OptionalTensor slots,
                      OptionalTensor destinations, OptionalTensor rewind, int64_t null_slot,
                      OptionalTensor rand_seed, int64_t philox_rounds) {
  require(!states.empty(), "states must hold a pool for each layer, and is empty");
  const Tensor& anchor = states[0];
  const Argument first("states", anchor, anchor);
  const int64_t layers = states.size();
  const Tensors tensors{keys, updates, scales, decays};

  WriteOut work{};
  work.heads = heads_of(first, Argument("log.keys", keys, anchor));
  work.per_channel = decays.dim() == 5 && decays.size(4) > 1;
  require_head_sizes("states", work.heads, work.per_channel);
  work.rounding = rounding_of(rand_seed, philox_rounds, anchor);
  require(layers == tensors.layers(), "states must hold a pool for each of log's ",
          tensors.layers(), " layers, got ", layers);
  int64_t sequences = slots ? kAny : first.size(0);
  const Rows rows = rows_of(cursors, log_rows, sequences, anchor);
  work.log = tensors.layer(0, rows, work.heads, work.per_channel, anchor);
  if (slots) work.slots = slots_of({"slots", *slots, anchor}, layers, sequences);
  if (destinations) {
    work.destinations = slots_of({"destinations", *destinations, anchor}, layers, sequences);
  }
  if (rewind) {
    require(destinations.has_value(), "rewind needs destinations");
    work.rewind = Argument("rewind", *rewind, anchor).int32().shaped({sequences}).view<1>();
  }
  work.sequences = sequences;
  work.pool_slots = std::min<int64_t>(first.size(0), INT_MAX);
  work.null_slot = null_slot >= 0 && null_slot <= INT_MAX ? null_slot : -1;

  const Shape shape{first.size(0), first.size(1), first.size(2), first.size(3)};
  std::vector<View<2>> pools;
  for (const Tensor& state : states) {
    const Argument pool("states", state, anchor);
    pool.typed(anchor.scalar_type(), "of one dtype").shaped(shape).writable().aligned_matrices();
    pools.push_back(pool.view<2>());
  }

  if (!Launch || sequences == 0) return;
  run_on_device_of(anchor, [&](const Device&, cudaStream_t stream) {
    WriteOut part = work;
    for (int layer = 0; layer < layers; layer += kLayersPerLaunch) {
      if (layer > 0) part.log = tensors.layer(layer, rows, work.heads, work.per_channel, anchor);
      part.first_layer = layer;
      part.layers = std::min<int64_t>(kLayersPerLaunch, layers - layer);
      std::copy_n(pools.begin() + layer, part.layers, part.pools);
      part.slots.data = work.slots.at(layer);
      part.destinations.data = work.destinations.at(layer);
      if (const cudaError_t status = run_write_out(part, stream)) return status;
    }
    return destinations ? cudaSuccess : run_clear(work, stream);
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(ebbtide, m) {
  define_with_check(m, "commit_log(Tensor(a!) cursors, Tensor? log_rows, Tensor? num_accepted)");
  define_with_check(m,
                    "write_log_states(Tensor(a!)[] states, Tensor keys, Tensor updates, "
                    "Tensor scales, Tensor decays, Tensor(b!) cursors, Tensor? log_rows, "
                    "Tensor? slots, Tensor? destinations, Tensor? rewind, int null_slot, "
                    "Tensor? rand_seed=None, int philox_rounds=10)");
}

STABLE_TORCH_LIBRARY_IMPL(ebbtide, CUDA, m) {
  m.impl("commit_log", TORCH_BOX(&commit_log<true>));
  m.impl("write_log_states", TORCH_BOX(&write_log_states<true>));
}

STABLE_TORCH_LIBRARY_IMPL(ebbtide, CPU, m) {
  m.impl("_check_commit_log", TORCH_BOX(&commit_log<false>));
  m.impl("_check_write_log_states", TORCH_BOX(&write_log_states<false>));
}

}  // namespace ebbtide::log
