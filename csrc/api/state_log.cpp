// Checks the arguments of the ops that work on a log between steps, and registers them.
#include "api/state_log_arguments.h"
#include "api/step_arguments.h"
#include "state_log/kernels.h"

namespace ebbtide::log {
namespace {

constexpr int64_t kAny = Shape::kAny;

template <bool Launch>
void commit_log(Tensor cursors, OptionalTensor log_rows, OptionalTensor num_accepted) {
  int64_t sequences = kAny;
  const Rows rows =
      rows_of(cursors, optional_argument("log_rows", log_rows, cursors), sequences, cursors);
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

// `slots` is [layers, sequences], or [sequences] if all layers use the same ones.
View<2> slots_of(const Argument& slots, int64_t layers, int64_t sequences) {
  if (slots.int32().rank() > 1) return slots.shaped({layers, sequences}).view<2>();
  const View<1> shared = slots.shaped({sequences}).view<1>();
  return {shared.data, {0, shared.stride[0]}, shared.dtype};
}

// The checked pools and log of a write-out.
struct Layers {
  const Tensors tensors;
  std::vector<View<2>> pools;
  WriteOut work{};

  Layers(const std::vector<Tensor>& states, const Tensors& tensors, int64_t null_slot)
      : tensors(tensors) {
    require(!states.empty(), "states must hold a pool for each layer, and is empty");
    const Tensor& anchor = states[0];
    const Argument first("states", anchor, anchor);
    work.heads = heads_of(first, Argument("log.keys", tensors.keys, anchor));
    work.per_channel = tensors.decays.dim() == 5 && tensors.decays.size(4) > 1;
    require_head_sizes("states", work.heads, kMaxValueDim, work.per_channel);
    require(std::ssize(states) == tensors.layers(), "states must hold a pool for each of log's ",
            tensors.layers(), " layers, got ", std::ssize(states));
    work.layers = states.size();
    work.pool_slots = std::min<int64_t>(first.size(0), INT_MAX);
    work.null_slot = null_slot >= 0 && null_slot <= INT_MAX ? null_slot : -1;
    const Shape shape{first.size(0), first.size(1), first.size(2), first.size(3)};
    for (const Tensor& state : states) {
      const Argument pool("states", state, anchor);
      pool.typed(anchor.scalar_type(), "of one dtype").shaped(shape).writable().aligned_matrices();
      pools.push_back(pool.view<2>());
    }
  }

  log::Log layer(int index, const Rows& rows, const Tensor& anchor) const {
    return tensors.layer(index, rows, work.heads, work.per_channel, anchor);
  }

  cudaError_t run(const Tensor& anchor, const Device& device, cudaStream_t stream) const {
    const auto [key_heads, group, key_dim, value_dim] = work.heads;
    require(!work.log.exponents || (key_dim == kBlockChannels && value_dim <= kBlockColumns),
            "on a GPU, a split log needs keys of ", kBlockChannels, " and values of up to ",
            kBlockColumns, ", got ", key_dim, " and ", value_dim);
    WriteOut part = work;
    for (int first = 0; first < std::ssize(pools); first += kLayersPerLaunch) {
      if (first > 0) part.log = layer(first, work.log.rows, anchor);
      part.layers = std::min<int64_t>(kLayersPerLaunch, std::ssize(pools) - first);
      std::copy_n(pools.begin() + first, part.layers, part.pools);
      part.slots.data = work.slots.at(first);
      part.destinations.data = work.destinations.at(first);
      if (const cudaError_t status = run_write_out(part, device, stream)) return status;
    }
    return cudaSuccess;
  }
};

// Without `destinations`, the states are written in place and the logs are emptied.
template <bool Launch>
void write_log_states(std::vector<Tensor> states, Tensor keys, Tensor updates, Tensor scales,
                      Tensor decays, Tensor cursors, OptionalTensor log_rows, OptionalTensor slots,
                      OptionalTensor destinations, OptionalTensor rewind, int64_t null_slot,
                      OptionalTensor rand_seed, int64_t philox_rounds) {
  Layers layers(states, {keys, updates, scales, decays}, null_slot);
  WriteOut& work = layers.work;
  const Tensor& anchor = states[0];
  work.rounding = rounding_of(rand_seed, philox_rounds, anchor);
  int64_t sequences = slots ? kAny : anchor.size(0);
  const Rows rows =
      rows_of(cursors, optional_argument("log_rows", log_rows, anchor), sequences, anchor);
  work.log = layers.layer(0, rows, anchor);
  work.sequences = sequences;
  if (slots) work.slots = slots_of({"slots", *slots, anchor}, states.size(), sequences);
  if (destinations) {
    work.destinations = slots_of({"destinations", *destinations, anchor}, states.size(), sequences);
  }
  if (rewind) {
    require(destinations.has_value(), "rewind needs destinations");
    work.rewind = Argument("rewind", *rewind, anchor).int32().shaped({sequences}).view<1>();
  }

  if (!Launch || sequences == 0) return;
  run_on_device_of(anchor, [&](const Device& device, cudaStream_t stream) {
    const cudaError_t status = layers.run(anchor, device, stream);
    return status || destinations ? status : run_clear(work, stream);
  });
}

template <bool Launch>
void fold_step(std::vector<Tensor> states, Tensor keys, Tensor updates, Tensor scales,
               Tensor decays, Tensor slots, Tensor last, OptionalTensor track_slots,
               OptionalTensor tracked, int64_t null_slot) {
  Layers layers(states, {keys, updates, scales, decays}, null_slot);
  WriteOut& work = layers.work;
  const Tensor& anchor = states[0];
  const int64_t rows = std::min<int64_t>(keys.size(1), kMaxSequences);
  work.log = layers.layer(0, {.count = static_cast<int>(rows)}, anchor);
  work.last = Argument("last", last, anchor).int32().shaped({kAny}).view<1>();
  const int64_t sequences = last.size(0);
  require(sequences <= rows, "log has ", rows, " rows for ", sequences, " sequences");
  work.sequences = sequences;
  work.slots = slots_of({"slots", slots, anchor}, states.size(), sequences);
  require(track_slots.has_value() == tracked.has_value(), "track_slots and tracked go together");
  if (tracked) {
    work.destinations = slots_of({"track_slots", *track_slots, anchor}, states.size(), sequences);
    work.tracked = Argument("tracked", *tracked, anchor).int32().shaped({sequences}).view<1>();
  }

  if (!Launch || sequences == 0) return;
  run_on_device_of(anchor, [&](const Device& device, cudaStream_t stream) {
    return layers.run(anchor, device, stream);
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(ebbtide, m) {
  define_with_check(m, "commit_log(Tensor(a!) cursors, Tensor? log_rows, Tensor? num_accepted)");
  define_with_check(m,
                    "write_log_states(Tensor(a!)[] states, Tensor(c!) keys, Tensor(d!) updates, "
                    "Tensor(e!) scales, Tensor(f!) decays, Tensor(b!) cursors, Tensor? log_rows, "
                    "Tensor? slots, Tensor? destinations, Tensor? rewind, int null_slot, "
                    "Tensor? rand_seed=None, int philox_rounds=10)");
  define_with_check(m,
                    "_fold_step(Tensor(a!)[] states, Tensor keys, Tensor updates, Tensor scales, "
                    "Tensor decays, Tensor slots, Tensor last, Tensor? track_slots, "
                    "Tensor? tracked, int null_slot)");
}

STABLE_TORCH_LIBRARY_IMPL(ebbtide, CUDA, m) {
  m.impl("commit_log", TORCH_BOX(&commit_log<true>));
  m.impl("write_log_states", TORCH_BOX(&write_log_states<true>));
  m.impl("_fold_step", TORCH_BOX(&fold_step<true>));
}

STABLE_TORCH_LIBRARY_IMPL(ebbtide, CPU, m) {
  m.impl("_check_commit_log", TORCH_BOX(&commit_log<false>));
  m.impl("_check_write_log_states", TORCH_BOX(&write_log_states<false>));
  m.impl("_check__fold_step", TORCH_BOX(&fold_step<false>));
}

}  // namespace ebbtide::log
