// A CTA of the deferred Mamba-2 step that takes whole heads of one group, with a thread for each of
// their rows. It is small, so that several on an SM cover each other's waits.
//
//   A thread for each channel   convolves B, C and x; its warp multiplies the logged keys
//   A warp for each token       makes the operand, multiplies C by the step's B, and appends
//   A thread for each row       writes the outputs, once its warp has multiplied the state
#pragma once

#include "mamba/deferred/share.cuh"
#include "mamba/time_step.cuh"
#include "state_log/readout.cuh"

namespace ebbtide::mamba {

template <typename State, int Warps, int Tokens>
struct RowShared {
  struct Head {
    log::Weights<false> weights;
    alignas(16) float steps[Tokens];
    float decays[Tokens];
  };

  log::Readout<State, Warps, Tokens> readout;  // Its operands are C.
  log::Vector b[Tokens];
  alignas(16) float rows[Tokens][Warps * kWarpSize + 4];  // x, and then the state's product with C
  Head heads[Warps];
  alignas(16) float key_dots[Tokens][Tokens];  // [t][s]: token t's C times token s's B
};

template <typename State, RowShape Shape>
struct RowCta : GroupShare {
  static constexpr RowShape kShape = Shape;
  static constexpr int kWarps = Shape.warps, kTokens = Shape.tokens;
  using Shared = RowShared<State, kWarps, kTokens>;
  using Channel = ConvChannelFor<kTokens>;
  static constexpr int kThreads = kWarps * kWarpSize,
                       kCtasPerSm = hopper_ctas_per_sm(sizeof(Shared));
  static constexpr int kChannels = log::kBlockChannels, kTileRows = log::kTileColumns;

  Shared& shared;

  __device__ static unsigned lane() { return threadIdx.x % kWarpSize; }
  __device__ bool has_row() const { return threadIdx.x < rows(); }
  __device__ bool has_channel() const {
    return kWarps == log::kChannelWarps || warp < log::kChannelWarps;
  }
  __device__ int tiles() const {
    return min(max(rows() / kTileRows - warp * log::kWarpTiles, 0), log::kWarpTiles);
  }

  __device__ log::TilePlace place_of(int tile) const {
    const auto [own, within] = position_of(tile * kTileRows);
    return {p.state.at(sequence.first_slot, head_of(own)) +
                within / static_cast<unsigned>(kTileRows) * shared.readout.kTileBytes,
            log.exponents_of(row, head_of(0) * p.sizes.dim + tile * kTileRows),
            make_uint3(head_of(own) * log::kWarps + within / kTileRows, sequence.first_slot, 0)};
  }

  // A tile past the last row gets the last head's.
  __device__ const log::Weights<false>& weights_of(int tile) const {
    return shared.heads[min(position_of(tile * kTileRows).own, heads - 1)].weights;
  }

  __device__ void fetch(Channel& channel, const ConvInput& input) const {
    channel.fetch(conv_step(), conv, sequence, input);
    channel.use_scratch(log.conv_scratch, row, input.channel);
  }

  __device__ void write_history(const Channel& channel) const {
    channel.write_history(conv_step(), conv, sequence.length);
  }

  // Multiplies token t's C by the step's B up to its own, and then makes it an operand.
  __device__ void use_c(int t) const {
    constexpr int kAtOnce = kTokens < 4 ? kTokens : 4, kRun = kWarpSize / kAtOnce;
    const float4 c = shared.readout.operands.vectors[t].four(lane());
#pragma unroll 1
    for (int first = 0; first <= t; first += kAtOnce) {
      float sums[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) sums[i] = dot(c, shared.b[first + i].four(lane()));
      const float sum = warp_reduce_scatter(sums);
      if (lane() % kRun == 0) shared.key_dots[t][first + lane() / kRun] = sum;
      if (kTokens <= kAtOnce) break;
    }
    shared.readout.operands.make(t, c);
  }

  // Appends the step's updates, scales and decays to the log. A warp takes one token of one head at
  // a time, counting from the last warp.
  __device__ void append_updates(int first_entry) const {
#pragma unroll 1
    for (unsigned item = kWarps - 1 - warp; item < heads * kTokens; item += kWarps) {
      const int t = item % kTokens, own = item / kTokens;
      if (t >= sequence.length) continue;
      const log::HeadLog head = log_of(own);
      const float size = log::store_normalised(nullptr, shared.b[t].channels, kChannels, false) *
                         log::store_normalised(head.update(first_entry + t),
                                               shared.rows[t] + own * p.sizes.dim, p.sizes.dim);
      if (lane() == 0) {
        head.scale(first_entry + t) = size * shared.heads[own].steps[t];
        head.decay(first_entry + t) = shared.heads[own].decays[t];
      }
    }
  }

  __device__ void write_outputs(Position at, const float (&x)[kTokens], float d) const {
    const auto& head = shared.heads[at.own];
    char* out = p.out.at(sequence.first_token, head_of(at.own), at.within);
    float steps[kTokens], decays[kTokens];
#pragma unroll
    for (int t = 0; t < kTokens; ++t, out += p.out.stride[0]) {
      if (t % 4 == 0 && t >= sequence.length) break;
      steps[t] = head.steps[t] * x[t], decays[t] = head.decays[t];
      float y = shared.rows[t][threadIdx.x];
#pragma unroll
      for (int s = 0; s <= t; ++s) y = fmaf(decays[s], y, steps[s] * shared.key_dots[t][s]);
      if (t < sequence.length) store_float(out, p.x.dtype, fmaf(d, x[t], y));
    }
  }

  __device__ void run(log::Cursor::Committed committed) const {
    auto& readout = shared.readout;
    const auto places = [&](int tile) { return place_of(tile); };
    const auto weights_of_tile = [&](int tile) -> const auto& { return weights_of(tile); };
    const auto& [groups, group_heads, dim, dstate] = p.sizes;
    const Position at = position_of(threadIdx.x);
    const int token = sequence.first_token;

    // All loads are issued before one is used. The log's come first, since a later wait for the
    // cursor would wait for the others too. The state's come last, so that they delay none.
    const int own_head = kWarps - 1 - warp;
    const int logged = log::length_within(committed.length, log);
    const bool writes_back = log::writes_back(logged, committed.cut, sequence.length, log.capacity);
    const int first_entry = writes_back ? 0 : logged;
    const int copied = readout.copied_index(warp);
    if (has_channel()) readout.copy_keys(warp, log_of(0).key(0) + copied, logged);
    if (copied < rows()) {
      const auto [own, within] = position_of(copied);
      readout.copy_updates(warp, log_of(own).update(0) + within, dim, logged);
    }
    log::Weights<false>::WeightLoader weights;
    if (own_head < heads) weights.fetch(log_of(own_head), logged);
    Channel b, c, x;
    Scalar d;
    uint32_t exponent = 1;
    if (has_channel()) {
      const int channel = groups * group_heads * dim + group() * dstate + threadIdx.x;
      fetch(b, {channel, p.b.at(token, group(), threadIdx.x), p.b.stride[0]});
      fetch(c, {channel + groups * dstate, p.c.at(token, group(), threadIdx.x), p.c.stride[0]});
    }
    if (has_row()) {
      const int head = head_of(at.own);
      fetch(x, {head * dim + at.within, p.x.at(token, head, at.within), p.x.stride[0]});
      if (p.d) d.fetch(p.d.at(head), p.d.dtype);
      if constexpr (std::is_same_v<State, log::Split>) {
        exponent = ptx::load_u8(place_of(0).exponents + threadIdx.x);
      }
    }
    const bool has_step = own_head < heads && lane() < sequence.length;
    TimeStep step;
    if (has_step) step.fetch(p, p.dt.at(token + lane(), head_of(own_head)), head_of(own_head));
    readout.request(warp, tiles(), places);

    float xs[kTokens];
    x.convolve(conv_step(), conv, xs);
#pragma unroll
    for (int t = 0; t < kTokens; ++t) shared.rows[t][threadIdx.x] = xs[t];
    if (has_row()) write_history(x);
    if (own_head < heads) weights.stage(shared.heads[own_head].weights);
    if (has_step) {
      const float size = step.size(p);
      shared.heads[own_head].steps[lane()] = size;
      shared.heads[own_head].decays[lane()] = step.decay(p, size);
    }
    if (has_channel()) {
      float bs[kTokens], cs[kTokens];
      b.convolve(conv_step(), conv, bs), c.convolve(conv_step(), conv, cs);
#pragma unroll
      for (int t = 0; t < kTokens; ++t) {
        shared.b[t].channels[threadIdx.x] = bs[t];
        readout.operands.vectors[t].channels[threadIdx.x] = cs[t];
      }
    }
    readout.wait_for_log();
    if (has_channel()) {
      readout.multiply_keys(warp, readout.operands.vectors, sequence.length,
                            shared.heads[0].weights);
    }
    __syncthreads();

    if (writes_back) readout.expect_write_back(warp, tiles(), places);

    const unsigned others = gridDim.x - 1, earlier = count_earlier_arrivals(others, logged);
#pragma unroll 1
    for (int t = warp; t < sequence.length; t += kWarps) use_c(kTokens == 1 ? 0 : t);
    append_updates(first_entry);
    __syncthreads();

    readout.stage_scales(warp, tiles(), exponent, places);
    if (tiles() > 0) {
      readout.template read<log::kWarpTiles>(warp * log::kWarpTiles, sequence.length,
                                             weights_of_tile,
                                             [&](int t) { return shared.rows[t]; });
    }
    if (has_row()) write_outputs(at, xs, d.value(p.d.dtype));
    if (__syncthreads_or(earlier == others)) {
      if (has_channel()) write_history(b), write_history(c);
#pragma unroll 1
      for (int t = kWarps - 1 - warp; t < sequence.length; t += kWarps) {
        log::store_normalised(log_of(0).key(first_entry + t), shared.b[t].channels, kChannels);
      }
    }
    if (blockIdx.x + blockIdx.y + threadIdx.x == 0) {
      log::record_step(log, row, sequence.length, writes_back);
    }
    if (writes_back && tiles() > 0)
      readout.write_back(warp * log::kWarpTiles, tiles(), places, weights_of_tile, p.rounding);
  }
};

}  // namespace ebbtide::mamba
