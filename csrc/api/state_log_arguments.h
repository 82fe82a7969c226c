// Checks the tensors of a state log.
#pragma once

#include <climits>

#include "api/step_arguments.h"
#include "state_log/log.h"

namespace ebbtide::log {

// Checks the cursors and the sequences' log rows. If `sequences` is Shape::kAny, this sets it.
inline Rows rows_of(const Tensor& cursors, const OptionalArgument& log_rows, int64_t& sequences,
                    const Tensor& anchor) {
  const Argument all("log.cursors", cursors, anchor);
  const int64_t bytes = all.int32().shaped({Shape::kAny, Shape::kAny}).size(1) * sizeof(int);
  require(bytes > 0 && bytes % sizeof(Cursor) == 0 && bytes <= INT_MAX,
          "log.cursors must have shape [rows, 4], or a multiple of 4 columns for a split log, got ",
          all.size(1), " columns");
  Rows rows{all.dense().data<Cursor>(),
            {},
            static_cast<int>(std::min<int64_t>(all.size(0), INT_MAX)),
            static_cast<unsigned>(bytes / sizeof(Cursor))};
  if (log_rows) {
    rows.of_sequence = log_rows->int32().shaped({sequences}).view<1>();
    sequences = log_rows->size(0);
  } else {
    require(sequences == Shape::kAny || sequences == rows.count, "without log_rows, log must have ",
            sequences, " rows, one for each sequence, got ", rows.count);
    sequences = rows.count;
  }
  require(sequences <= kMaxSequences, "a call takes at most ", kMaxSequences, " sequences, got ",
          sequences);
  return rows;
}

inline void require_head_sizes(const char* name, const Heads& heads, int most_columns,
                               bool per_channel = false) {
  const auto fits = [](int size, int most) {
    return size > 0 && size % kTileColumns == 0 && size <= most;
  };
  const int most_channels = per_channel ? kBlockChannels : kMaxKeyDim;
  require(fits(heads.value_dim, most_columns) && fits(heads.key_dim, most_channels),
          "the head sizes of ", name, " must be multiples of 16 up to ", most_columns, " and ",
          most_channels, ", got ", heads.value_dim, " and ", heads.key_dim);
}

// Returns whether a deferred step is a verify, and if so limits its length. A verify's conv keeps
// every token's history, in `state` or else in `scratch`, as if its slot table had the same slot in
// every column.
inline bool route_verify(const RoutingTensors& in, Routing& routing, Conv& conv,
                         const Argument& state, const OptionalTensor& scratch, Log& log) {
  const auto tokens_of = [&](const auto& history) -> int {
    return std::clamp<int64_t>(history.size(2) - (conv.width - 2), 0, INT_MAX);
  };
  if (scratch) {
    require(!in.num_accepted, "pass either conv_scratch or num_accepted");
    const View<3> view = in("conv_scratch", *scratch)
                             .typed(state.type(), "of conv_state's dtype")
                             .shaped({log.rows.count, state.size(1), Shape::kAny})
                             .writable()
                             .view<3>();
    if (state.size(2) == 1) conv.state.stride[2] = view.stride[2];
    require(scratch->size(2) == 1 || view.stride[2] == conv.state.stride[2],
            "conv_scratch must have conv_state's stride between columns");
    log.conv_scratch = {view.data, {view.stride[0], view.stride[1]}, view.dtype};
    limit_length(routing, tokens_of(*scratch), "conv_scratch");
  } else if (in.num_accepted) {
    routing.slot_columns = tokens_of(state);
    limit_length(routing, routing.slot_columns, "conv_state");
  }
  return scratch || in.num_accepted;
}

// A log of all layers, as the ops receive it.
struct Tensors {
  const Tensor &keys, &updates, &scales, &decays;

  int64_t layers() const { return keys.size(0); }

  // Checks the log against a model's heads, and gives one of its layers.
  Log layer(int64_t index, const Rows& rows, const Heads& heads, bool per_channel,
            const Tensor& anchor) const {
    constexpr int64_t kAny = Shape::kAny;
    const Argument k("log.keys", keys, anchor), u("log.updates", updates, anchor);
    const Argument s("log.scales", scales, anchor), d("log.decays", decays, anchor);
    k.shaped({kAny, rows.count, heads.key_heads, kAny, heads.key_dim});
    const int64_t capacity = k.size(3), channels = per_channel ? heads.key_dim : 1;
    require(capacity >= 1 && capacity <= kMaxEntries, "log must hold 1 to ", kMaxEntries,
            " entries, got ", capacity);
    const Shape entries{layers(), rows.count, heads.key_heads * heads.group, capacity};
    k.typed(ScalarType::Half, "float16").dense();
    u.typed(ScalarType::Half, "float16").shaped(entries.followed_by(heads.value_dim)).dense();
    s.typed(ScalarType::Float, "float32").shaped(entries).dense();
    d.typed(ScalarType::Float, "float32").shaped(entries.followed_by(channels)).dense();
    require(scales.numel() <= INT_MAX, "log can have at most ", INT_MAX, " entries in all");
    require(index >= 0 && index < layers(), "layer must be one of the log's ", layers(), ", got ",
            index);

    uint8_t* exponents = nullptr;
    if (rows.stride > 1) {
      const int64_t each = int64_t{heads.key_heads} * heads.group * heads.value_dim;
      const int64_t columns = (sizeof(Cursor) + layers() * each) / sizeof(int);
      require(rows.row_bytes() == columns * sizeof(int), "log.cursors must have 4 columns, or ",
              columns, " for a split log, got ", rows.row_bytes() / sizeof(int));
      require(anchor.scalar_type() == ScalarType::Float, "a split log needs a float32 state, got ",
              anchor.scalar_type());
      exponents = reinterpret_cast<uint8_t*>(rows.cursors + 1) + index * each;
    }

    const auto start = [&](const Tensor& tensor) { return tensor.numel() / layers() * index; };
    return {rows,
            k.data<uint16_t>() + start(keys),
            u.data<uint16_t>() + start(updates),
            s.data<float>() + start(scales),
            d.data<float>() + start(decays),
            exponents,
            static_cast<int>(capacity),
            static_cast<int>(index)};
  }
};

}  // namespace ebbtide::log
